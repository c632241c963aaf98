package composite

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/events"
)

// Shorter values, such as "true" or a port, turn up in messages by chance.
const minSecretLength = 6

const redacted = "[redacted]"

// redact makes a message fit to publish. Functions and the API server both
// quote values in their errors, and some of those come from Secrets.
func (p *pass) redact(message string) string {
	if message == "" {
		return ""
	}
	var values Secrets
	for _, objects := range p.source.resources {
		values.Add(objects...)
	}
	if p.observed != nil {
		for _, f := range p.observed.found {
			values.Add(f.object)
		}
	}
	if p.plan != nil {
		for _, r := range p.plan.Resources {
			values.Add(r.Object)
		}
		for _, v := range p.plan.ConnectionDetails {
			values = append(values, string(v))
		}
	}
	return events.Shorten(values.Redact(message))
}

// Secrets are values that must not be published.
type Secrets []string

// Add takes in the values of those objects that are Secrets.
func (s *Secrets) Add(objects ...*unstructured.Unstructured) {
	for _, o := range objects {
		if apply.IsSecret(o) {
			*s = append(*s, secretValues(o)...)
		}
	}
}

// Redact replaces the values in a message.
func (s *Secrets) Redact(message string) string {
	// The longest goes first, or a value inside it would leave the rest showing.
	slices.SortFunc(*s, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	for _, v := range *s {
		if v = strings.TrimSpace(v); len(v) >= minSecretLength {
			asJSON, _ := json.Marshal(v) // A string always encodes.
			asGo := strconv.Quote(v)
			message = strings.NewReplacer(v, redacted, asGo[1:len(asGo)-1], redacted, string(asJSON[1:len(asJSON)-1]), redacted).Replace(message)
		}
	}
	return message
}

// secretValues returns a Secret's values, both encoded and not.
func secretValues(secret *unstructured.Unstructured) []string {
	var values []string
	for _, field := range []string{"data", "stringData"} {
		entries, _ := secret.Object[field].(map[string]any)
		for _, v := range entries {
			text := fmt.Sprint(v)
			values = append(values, text)
			if plain, err := base64.StdEncoding.DecodeString(text); err == nil {
				values = append(values, string(plain))
			}
		}
	}
	return values
}
