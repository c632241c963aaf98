package composite

import (
	"github.com/stillplane/stillplane/internal/events"
	"github.com/stillplane/stillplane/internal/redact"
)

// redact makes a message fit to publish.
func (p *pass) redact(message string) string {
	if message == "" {
		return ""
	}
	var values redact.Secrets
	for _, objects := range p.source.resources {
		values.Add(objects...)
	}
	if p.observed != nil {
		for _, f := range p.observed.found {
			values.Add(f.object)
		}
	}
	if p.plan != nil {
		for _, s := range p.plan.Steps {
			values.AddDesired(s.Desired)
		}
		for _, r := range p.plan.Resources {
			values.Add(r.Object)
		}
		for _, v := range p.plan.ConnectionDetails {
			values.AddValue(string(v))
		}
	}
	return events.Shorten(values.Redact(message))
}
