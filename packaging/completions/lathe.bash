# Completion for lathe in bash 3.2 and later. The program itself knows its options and models.
_lathe() {
    local words=() rest=${COMP_LINE:0:COMP_POINT} piece joins= i
    # bash also splits at ":" and "=", which model names and --option=value hold.
    for ((i = 0; i <= COMP_CWORD; i++)); do
        piece=${COMP_WORDS[i]}
        ((i < COMP_CWORD)) || piece=${rest#"${rest%%[![:space:]]*}"}
        [[ $rest == [[:space:]]* ]] && joins=
        if [[ $joins ]]; then words[${#words[@]} - 1]+=$piece; else words+=("$piece"); fi
        rest=${rest#*"$piece"} joins=yes
    done

    # $2 is the part that bash will replace.
    local typed=${words[${#words[@]} - 1]} kind candidate
    [[ $typed == --*=* ]] && typed=${typed#*=}
    typed=${typed%"$2"}
    COMPREPLY=()
    {
        read -r kind
        while IFS=$'\t' read -r candidate _; do COMPREPLY+=("${candidate#"$typed"}"); done
    } < <("${1/#\~\//$HOME/}" complete "${words[@]:1}" 2>/dev/null)

    if [[ $kind != files ]]; then
        compopt +o default 2>/dev/null
    elif ((${#COMPREPLY[@]})); then # bash offers files by itself only when there is nothing else
        while IFS= read -r candidate; do
            COMPREPLY+=("$candidate")
            compopt -o filenames 2>/dev/null
        done < <(compgen -f -- "$2")
    fi
}
complete -o default -F _lathe lathe
