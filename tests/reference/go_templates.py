"""Go templates in the styles of Ollama's library, and their snippets."""

from pathlib import Path

TURNS = (
    "{{ if .System }}### Rules:\n{{ .System }}\n\n{{ end }}"
    "### Task:\n{{ .Prompt }}\n\n### Reply:\n{{ .Response }}\n\n"
)


def chatml(calls: str, thinking: tuple[str, str] = ("<think>", "</think>")) -> str:
    """With tools, reasoning and a suffix. `calls` writes a message's .ToolCalls."""
    opening, closing = thinking
    return (
        "{{- if .Suffix }}<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}<MID>{{ else }}"
        "{{- if or .System .Tools }}<|im_start|>system\n{{ .System }}"
        "{{ range .Tools }}\n{{ .Function }}{{ end }}<|im_end|>\n{{ end }}"
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{- if eq .Role "system" }}{{ continue }}{{ end }}<|im_start|>{{ .Role }}\n'
        '{{ if eq .Role "tool" }}{{ .ToolName }}: {{ end }}'
        "{{ if and $.IsThinkSet .Thinking }}" + opening + "{{ .Thinking }}" + closing + "{{ end }}"
        "{{ .Content }}{{ if .ToolCalls }}" + calls + "{{ end }}"
        '{{ if or (not $last) (ne .Role "assistant") }}<|im_end|>\n{{ end }}'
        '{{ if and $last (ne .Role "assistant") }}<|im_start|>assistant\n'
        "{{ if and $.IsThinkSet (not $.Think) }}" + opening + closing + "{{ end }}"
        "{{ end }}{{ end }}{{ end }}"
    )


JSON_CALL = '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
CHATML = chatml("{{ range .ToolCalls }}<tool_call>\n" + JSON_CALL + "\n</tool_call>{{ end }}")


def snippets() -> list[tuple[str, bool]]:
    """Each with whether it must fail. The first action makes it a template over .Messages."""
    lines = Path(__file__).with_name("go_snippets.txt").read_text().splitlines()
    spaces = str.maketrans("⏎␍⇥", "\n\r\t")
    return [
        ("{{ $_ := .Messages }}" + line.removeprefix("!").translate(spaces), line.startswith("!"))
        for line in lines
    ]
