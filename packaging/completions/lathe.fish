# Completion for lathe. The program itself knows its options and models.
function __lathe_candidates
    set -l words (commandline -opc)
    set -l partial (commandline -ct)
    set -l lines ($words[1] complete $words[2..-1] "$partial" 2>/dev/null)
    set -l option (string match -r -- '^--[^=]*=' "$partial")
    test "$lines[1]" = files
    and set -a lines (__fish_complete_path (string replace -r -- '^--[^=]*=' '' "$partial"))
    string join \n -- "$option"$lines[2..-1]
end

complete -c lathe -f -a '(__lathe_candidates)'
