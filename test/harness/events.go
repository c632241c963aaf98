package harness

import (
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Events returns the events about objects of a name, oldest first.
func (e *Env) Events(name string) []Object {
	e.T.Helper()
	events := e.Kind("v1", "Event").List()
	if strings.Contains(name, e.ID) {
		events = append(events, e.Kind("v1", "Event").In(metav1.NamespaceDefault).List()...)
	}
	return slices.DeleteFunc(events, func(ev Object) bool { return ev.Str("involvedObject.name") != name })
}

// EventsWith returns those whose type, reason and message hold all the texts.
func (e *Env) EventsWith(name string, texts ...string) []Object {
	e.T.Helper()
	return slices.DeleteFunc(e.Events(name), func(ev Object) bool {
		return !containsAll(ev.Str("type")+" "+ev.Str("reason")+" "+ev.Str("message"), texts)
	})
}

// AwaitEvent waits for EventsWith to find one.
func (e *Env) AwaitEvent(name string, texts ...string) {
	e.T.Helper()
	e.Eventually(func() error {
		if len(e.EventsWith(name, texts...)) > 0 {
			return nil
		}
		var seen []string
		for _, ev := range e.Events(name) {
			seen = append(seen, ev.Str("reason")+": "+ev.Str("message"))
		}
		return fmt.Errorf("no event of %s has %q among %q", name, texts, seen)
	})
}
