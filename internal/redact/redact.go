// Package redact takes the values of Secrets out of messages. Functions and the
// API server both quote values in their errors.
package redact

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
)

// Shorter values, such as "true" or a port, turn up in messages by chance.
const minLength = 6

// Secrets are values that must not be published. The zero value has none.
type Secrets struct{ values map[string]bool }

// Add takes in the values, both encoded and not, of those objects that are Secrets.
func (s *Secrets) Add(objects ...*unstructured.Unstructured) {
	for _, o := range objects {
		if o == nil || !apply.IsSecret(o) {
			continue
		}
		for _, field := range []string{"data", "stringData"} {
			entries, _ := o.Object[field].(map[string]any)
			for _, v := range entries {
				text := fmt.Sprint(v)
				s.AddValue(text)
				if plain, err := base64.StdEncoding.DecodeString(text); err == nil {
					s.AddValue(string(plain))
				}
			}
		}
	}
}

// AddDesired takes in the Secrets and connection details that a step desires. It
// may quote one that is never applied.
func (s *Secrets) AddDesired(state *fnv1.State) {
	for _, r := range state.GetResources() {
		if r.GetResource().GetFields()["kind"].GetStringValue() == "Secret" {
			s.Add(&unstructured.Unstructured{Object: r.GetResource().AsMap()})
		}
	}
	for _, v := range state.GetComposite().GetConnectionDetails() {
		s.AddValue(string(v))
	}
}

// AddValue takes in one value, less the white space around it.
func (s *Secrets) AddValue(v string) {
	if v = strings.TrimSpace(v); v == "" {
		return
	}
	if s.values == nil {
		s.values = map[string]bool{}
	}
	s.values[v] = true
}

// In reports whether a text is one of the values, however short, or holds one
// that Redact would replace.
func (s *Secrets) In(text string) bool { return s.values[text] || s.Redact(text) != text }

// Redact replaces the values in a message, also where Go or JSON has quoted them.
func (s *Secrets) Redact(message string) string {
	const mark = "[redacted]"
	// The longest goes first, or a value inside it would leave the rest showing.
	// Ties need an order too, as a message that varies is written again.
	longestFirst := func(a, b string) int { return cmp.Or(cmp.Compare(len(b), len(a)), cmp.Compare(a, b)) }
	for _, v := range slices.SortedFunc(maps.Keys(s.values), longestFirst) {
		if len(v) < minLength {
			break
		}
		asJSON, _ := json.Marshal(v) // A string always encodes.
		asGo := strconv.Quote(v)
		message = strings.NewReplacer(v, mark, asGo[1:len(asGo)-1], mark, string(asJSON[1:len(asJSON)-1]), mark).Replace(message)
	}
	return message
}
