package spin

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/stillplane/stillplane/apis/apiextensions/v1alpha1"
)

const (
	// maxListed is the most fields or managers that a message names.
	maxListed = 3

	// maxReported is the most episodes that a summary spells out.
	maxReported = 5

	unreported = "And %d more; see this XR's events."
)

// A Diagnosis is what the message of an episode says.
type Diagnosis struct {
	Cause Cause `json:"cause"`

	// Fields spin, and so do MoreFields others.
	Fields     []string `json:"fields"`
	MoreFields int      `json:"moreFields,omitempty"`

	// Resource is the composition resource name, and Kind and Name are its
	// object's. All three are empty if the fields are the XR's own.
	Resource string `json:"resource,omitempty"`
	Kind     string `json:"kind,omitempty"`
	Name     string `json:"name,omitempty"`

	Problem string `json:"problem"`
	// Managers and Step are those that Problem names.
	Managers []string `json:"managers,omitempty"`
	Step     string   `json:"step,omitempty"`

	Policy string                 `json:"policy"`
	Action v1alpha1.DampingAction `json:"action"`
	Fix    string                 `json:"fix"`
}

// String returns the message, which is one line.
func (d Diagnosis) String() string {
	subject := "this XR"
	if d.Kind != "" {
		subject = fmt.Sprintf("resource %q (%s/%s)", d.Resource, d.Kind, d.Name)
	}
	line := fmt.Sprintf("%s on %s of %s: %s. Policy %q applies %s. Fix: %s.", d.Cause, d.FieldList(), subject, d.Problem, d.Policy, d.Action, d.Fix)
	return strings.ReplaceAll(line, "\n", " ") // A map's key may hold anything.
}

// FieldList names the first few fields, and counts the others.
func (d Diagnosis) FieldList() string { return list(d.Fields, d.MoreFields) }

func list(items []string, more int) string {
	shown := items[:min(len(items), maxListed)]
	text := strings.Join(shown, ", ")
	if more += len(items) - len(shown); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}

// Summarize returns the message of the Responsive condition.
func Summarize(episodes []Record) string {
	var lines []string
	for _, e := range episodes[:min(len(episodes), maxReported)] {
		lines = append(lines, e.Message)
	}
	if extra := len(episodes) - len(lines); extra > 0 {
		lines = append(lines, fmt.Sprintf(unreported, extra))
	}
	return strings.Join(lines, "\n")
}

// A Summary is the message of the Responsive condition, parsed.
type Summary struct {
	Diagnoses []Diagnosis
	// More counts the episodes that were left out.
	More int
	// Foreign are lines in another format, such as Crossplane's own.
	Foreign []string
}

const quoted = `"(?:[^"\\]|\\.)*"`

var (
	quotedText = regexp.MustCompile(quoted)
	message    = regexp.MustCompile(`^(\w+) on (.+?)(?: and (\d+) more)? of (?:this XR|resource (` + quoted + `) \(([^/]+)/(.*?)\)): ` +
		`(.+)\. Policy (` + quoted + `) applies (\w+)\. Fix: (.+)\.$`)
)

// ParseSummary undoes Summarize.
func ParseSummary(text string) Summary {
	var s Summary
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		if m := message.FindStringSubmatch(line); m != nil {
			s.Diagnoses = append(s.Diagnoses, parseDiagnosis(m))
		} else if _, err := fmt.Sscanf(line, unreported, &s.More); err != nil && line != "" {
			s.Foreign = append(s.Foreign, line)
		}
	}
	return s
}

func parseDiagnosis(m []string) Diagnosis {
	d := Diagnosis{
		Cause: Cause(m[1]), Fields: strings.Split(m[2], ", "), Resource: unquote(m[4]), Kind: m[5], Name: m[6],
		Problem: m[7], Policy: unquote(m[8]), Action: v1alpha1.DampingAction(m[9]), Fix: m[10],
	}
	d.MoreFields, _ = strconv.Atoi(m[3]) // None is zero.
	for _, name := range quotedText.FindAllString(d.Problem, -1) {
		if d.Cause == Fight {
			d.Managers = append(d.Managers, unquote(name))
		} else {
			d.Step = unquote(name)
		}
	}
	return d
}

func unquote(s string) string {
	if plain, err := strconv.Unquote(s); err == nil {
		return plain
	}
	return s
}
