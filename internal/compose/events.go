package compose

import (
	"fmt"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
)

// ReasonCompose is the reason of events about composing.
const ReasonCompose = "ComposeResources"

// ReasonIgnored is the reason of events about fields that are set to no effect.
const ReasonIgnored = "IgnoredFields"

// An Event is a Kubernetes event for the XR.
type Event struct {
	Warning bool
	Reason  string
	Message string

	// ForClaim is the message, if any, that the XR's claim is to get too.
	ForClaim string
}

// Events returns what the plan has to tell the XR's owner.
func (p *Plan) Events() []Event {
	var events []Event
	for _, r := range p.Results {
		e := Event{
			Warning: r.Severity != fnv1.Severity_SEVERITY_NORMAL,
			Reason:  r.Reason,
			Message: fmt.Sprintf("Pipeline step %q: %s", r.Step, r.Message),
		}
		if r.ForClaim {
			e.ForClaim = r.Message
		}
		events = append(events, e)
	}
	for _, r := range p.Resources {
		if r.Displaced != "" {
			events = append(events, Event{
				Warning: true,
				Reason:  "NamespaceOverridden",
				Message: fmt.Sprintf("Composed resource %q asks for namespace %q, but a namespaced XR composes only in its own, %q",
					r.Name, r.Displaced, r.Object.GetNamespace()),
			})
		}
	}
	return events
}
