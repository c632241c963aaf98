// Package dryrun tests "core start --dry-run" from outside. It has a control
// plane of its own, since a report covers the whole cluster.
package dryrun

import (
	"os"
	"slices"
	"strings"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

var suite h.Suite

func TestMain(m *testing.M) { os.Exit(suite.Run(m)) }

// A report is the output of a dry run.
type report struct {
	*h.Env
	text string
}

// dryRun makes one, which must end with the given status and change nothing.
// The suite's core must not be running, or its requests would count too.
func dryRun(e *h.Env, status int, flags ...string) report {
	e.T.Helper()
	m := e.Meter()
	out, got := e.Run(append([]string{"core", "start", "--dry-run", "--enable-webhooks", "--bind-address=127.0.0.1"}, flags...)...)
	e.T.Log(out)
	if got != status {
		e.T.Fatalf("the exit status is %d, want %d", got, status)
	}
	for _, w := range m.Writes() {
		if !strings.Contains(w.URI, "dryRun=All") || strings.HasPrefix(w.Verb, "delete") || w.Resource == "events" {
			e.T.Errorf("the dry run sent %s %s", w.Verb, w.URI)
		}
	}
	return report{e, out}
}

func title(k h.Kind, name string) string {
	return k.GroupKind() + " " + strings.TrimPrefix(k.Namespace+"/"+name, "/")
}

// has asserts that there is a line about an object, which holds the texts.
func (r report) has(verb string, k h.Kind, name string, texts ...string) {
	r.T.Helper()
	want := verb + " " + title(k, name)
	for line := range strings.SplitSeq(r.text, "\n") {
		head, rest, _ := strings.Cut(line, ": ")
		if head == want && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(rest, text) }) {
			return
		}
	}
	r.T.Errorf("the report has no line %q with %q", want, texts)
}

func (r report) lacks(texts ...string) {
	r.T.Helper()
	for _, text := range texts {
		if strings.Contains(r.text, text) {
			r.T.Errorf("the report mentions %q", text)
		}
	}
}

// names returns the names of the objects that would be written.
func (r report) names() (names []string) {
	for line := range strings.Lines(r.text) {
		if words := strings.Fields(line); words[0] != "#" {
			name := strings.TrimSuffix(words[2], ":")
			names = append(names, name[strings.Index(name, "/")+1:])
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
