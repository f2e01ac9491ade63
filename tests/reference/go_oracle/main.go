// Renders cases with Go's own text/template and encoding/json: one JSON object in and out for each.
//
// The shapes of the data and the order of turns follow Ollama's template/template.go and
// api/types.go. A function and its parameters print as JSON, as docs/text.md says.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"text/template"
	"text/template/parse"
	"time"
)

func toJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

type typeNames []string

func (names *typeNames) UnmarshalJSON(text []byte) error {
	if text[0] == '"' {
		text = []byte("[" + string(text) + "]")
	}
	return json.Unmarshal(text, (*[]string)(names))
}

func (names typeNames) MarshalJSON() ([]byte, error) {
	if len(names) == 1 {
		return json.Marshal(names[0])
	}
	return json.Marshal([]string(names))
}

func (names typeNames) String() string {
	if len(names) < 2 {
		return strings.Join(names, "")
	}
	return fmt.Sprint([]string(names))
}

type property struct {
	AnyOf       []property `json:"anyOf,omitempty"`
	Type        typeNames  `json:"type,omitempty"`
	Items       any        `json:"items,omitempty"`
	Description string     `json:"description,omitempty"`
	Enum        []any      `json:"enum,omitempty"`
	// Ollama keeps these in the request's order, so cases list them sorted.
	Properties *properties `json:"properties,omitempty"`
	Required   []string    `json:"required,omitempty"`
}

func (p property) ToTypeScriptType() string {
	spellings := map[string]string{"string": "string", "number": "number", "integer": "number",
		"boolean": "boolean", "null": "null", "array": "any[]", "object": "Record<string, any>"}
	var parts []string
	for _, choice := range p.AnyOf {
		parts = append(parts, choice.ToTypeScriptType())
	}
	for i := 0; len(p.AnyOf) == 0 && i < max(len(p.Type), 1); i++ {
		parts = append(parts, "any")
		if i < len(p.Type) && spellings[p.Type[i]] != "" {
			parts[i] = spellings[p.Type[i]]
		}
	}
	return strings.Join(parts, " | ")
}

type properties map[string]property

type parameters struct {
	Type       string     `json:"type"`
	Defs       any        `json:"$defs,omitempty"`
	Items      any        `json:"items,omitempty"`
	Required   []string   `json:"required,omitempty"`
	Properties properties `json:"properties"`
}

type function struct {
	Name        string     `json:"name"`
	Description string     `json:"description"`
	Parameters  parameters `json:"parameters"`
}

type tool struct {
	Type     string   `json:"type"`
	Items    any      `json:"items,omitempty"`
	Function function `json:"function"`
}

type tools []tool
type arguments map[string]any

func objectJSON(value any) string {
	if text := toJSON(value); text != "null" {
		return text
	}
	return "{}"
}

func (value properties) String() string { return objectJSON(value) }
func (value arguments) String() string  { return objectJSON(value) }
func (value parameters) String() string { return toJSON(value) }
func (value function) String() string   { return toJSON(value) }
func (value tool) String() string       { return toJSON(value) }
func (value tools) String() string      { return toJSON(value) }

type call struct {
	ID       string
	Function struct {
		Index     int
		Name      string
		Arguments arguments
	}
}

type message struct {
	Role, Content, Thinking string
	Images                  [][]byte
	ToolCalls               []call
	ToolName, ToolCallID    string
}

type request struct {
	Template, Prompt, Suffix, ThinkLevel string
	Think, IsThinkSet                    bool
	Messages                             []*message
	Tools                                tools
}

func daysAgo(days int) func(...string) string {
	return func(...string) string { return time.Now().AddDate(0, 0, -days).Format(time.DateOnly) }
}

func compile(source string) *template.Template {
	return template.Must(template.New("").Option("missingkey=zero").Funcs(template.FuncMap{
		"json": toJSON, "currentDate": daysAgo(0), "yesterdayDate": daysAgo(1),
		"toTypeScriptType": func(value any) string {
			found, _ := value.(property)
			return found.ToTypeScriptType()
		},
	}).Parse(source))
}

// Go prints a tree without its comments, and each action on one line.
func names(t *template.Template, field string) bool {
	pattern := regexp.MustCompile(`(?i)\{\{[^\n}]*\.` + field + `\b`)
	for _, each := range t.Templates() {
		if pattern.MatchString(each.Root.String()) {
			return true
		}
	}
	return false
}

// Drops all that follows the first action to print .Response, and says whether there was one.
func cutAfterResponse(list *parse.ListNode) bool {
	for i := 0; list != nil && i < len(list.Nodes); i++ {
		var branch *parse.BranchNode
		found := false
		switch node := list.Nodes[i].(type) {
		case *parse.ActionNode:
			found = strings.Contains(node.String(), ".Response")
		case *parse.IfNode:
			branch = &node.BranchNode
		case *parse.WithNode:
			branch = &node.BranchNode
		case *parse.RangeNode:
			branch = &node.BranchNode
		}
		if branch != nil && cutAfterResponse(branch.List) {
			branch.ElseList, found = nil, true
		}
		if found || branch != nil && cutAfterResponse(branch.ElseList) {
			list.Nodes = list.Nodes[:i+1]
			return true
		}
	}
	return false
}

func render(r request) string {
	var out strings.Builder
	t := compile(r.Template)
	run := func(data map[string]any) {
		data["Think"], data["ThinkLevel"], data["IsThinkSet"] = r.Think, r.ThinkLevel, r.IsThinkSet
		if err := t.Execute(&out, data); err != nil {
			panic(err)
		}
	}
	if r.Suffix != "" {
		run(map[string]any{"Prompt": r.Prompt, "Suffix": r.Suffix, "Response": ""})
		return out.String()
	}
	var instructions []string
	var joined []*message
	for _, each := range r.Messages {
		if each.Role == "system" {
			instructions = append(instructions, each.Content)
		}
		if last := len(joined) - 1; last >= 0 && joined[last].Role == each.Role && each.Role != "tool" {
			joined[last].Content += "\n\n" + each.Content
		} else {
			joined = append(joined, each)
		}
	}
	if names(t, "Messages") {
		run(map[string]any{"System": strings.Join(instructions, "\n\n"), "Messages": joined,
			"Tools": r.Tools, "Response": ""})
		return out.String()
	}
	if !names(t, "Response") {
		t = compile(r.Template + "{{ .Response }}")
	}
	turn := map[string]string{}
	endTurn := func() {
		run(map[string]any{"System": turn["system"], "Prompt": turn["user"], "Response": turn["assistant"]})
		clear(turn)
	}
	for _, each := range joined {
		if each.Role == "system" && turn["user"]+turn["assistant"] != "" ||
			each.Role == "user" && turn["assistant"] != "" {
			endTurn()
		}
		turn[each.Role] = each.Content
	}
	cutAfterResponse(t.Root)
	endTurn()
	return out.String()
}

func answer(r request) (reply map[string]string) {
	defer func() {
		if failure := recover(); failure != nil {
			reply = map[string]string{"error": fmt.Sprint(failure)}
		}
	}()
	return map[string]string{"text": render(r)}
}

func main() {
	for in := json.NewDecoder(os.Stdin); in.More(); {
		var r request
		if err := in.Decode(&r); err != nil {
			panic(err)
		}
		fmt.Println(toJSON(answer(r)))
	}
}
