package spin

import (
	"cmp"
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

	thisXR     = "this XR"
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
	// Of names any other object that has the fields, such as "this claim".
	Of string `json:"of,omitempty"`

	Problem string `json:"problem"`
	// Managers and Step are those that Problem names.
	Managers []string `json:"managers,omitempty"`
	Step     string   `json:"step,omitempty"`

	Policy string                 `json:"policy"`
	Action v1alpha1.DampingAction `json:"action"`
	// Note is a further sentence, if any.
	Note string `json:"note,omitempty"`
	Fix  string `json:"fix"`
}

// String returns the message, which is one line.
func (d Diagnosis) String() string {
	subject := cmp.Or(d.Of, thisXR)
	if d.Kind != "" {
		subject = fmt.Sprintf("resource %q (%s/%s)", d.Resource, d.Kind, d.Name)
	}
	line := fmt.Sprintf("%s on %s of %s: %s. Policy %q applies %s. %s.",
		d.Cause, d.FieldList(), subject, d.Problem, d.Policy, d.Action, strings.TrimSpace(d.Note+" Fix: "+d.Fix))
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

// Ended returns what to say when the episode with this message is over.
func Ended(message string) string {
	what, _, _ := strings.Cut(message, ": ")
	return "Ended: " + what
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
	message    = regexp.MustCompile(`^(\w+) on (.+?)(?: and (\d+) more)? of (?:((?:this|its) [\w ]+)|resource (` + quoted + `) \(([^/]+)/(.*?)\)): ` +
		`(.+)\. Policy (` + quoted + `) applies (\w+)\. (?:(.+) )?Fix: (.+)\.$`)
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
		Cause: Cause(m[1]), Fields: strings.Split(m[2], ", "), Resource: unquote(m[5]), Kind: m[6], Name: m[7],
		Problem: m[8], Policy: unquote(m[9]), Action: v1alpha1.DampingAction(m[10]), Note: m[11], Fix: m[12],
	}
	if m[4] != thisXR {
		d.Of = m[4]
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
