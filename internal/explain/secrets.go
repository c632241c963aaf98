package explain

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
)

// Shorter values turn up inside other text by chance.
const minSecretLength = 6

// secrets are the values of every Secret that has been read, in each encoding.
type secrets map[string]bool

func (s secrets) learn(o *unstructured.Unstructured) {
	if o == nil || !apply.IsSecret(o) {
		return
	}
	data, _, _ := unstructured.NestedStringMap(o.Object, "data")
	for _, encoded := range data {
		plain, _ := base64.StdEncoding.DecodeString(encoded) // The API server has checked it.
		v := strings.TrimSpace(string(plain))
		// Errors quote values, in Go's way or in JSON's.
		asJSON, _ := json.Marshal(v)
		for _, quoted := range []string{strconv.Quote(v), string(asJSON)} {
			s[quoted[1:len(quoted)-1]] = true
		}
		s[encoded], s[v] = true, true
	}
	delete(s, "")
}

func (s secrets) learnAll(root *Node) { root.walk(func(n *Node) { s.learn(n.object) }) }

// redact takes the values out of a message, the longest first, lest one inside
// another leave the rest showing.
func (s secrets) redact(message string) string {
	for _, v := range slices.SortedFunc(maps.Keys(s), func(a, b string) int { return cmp.Compare(len(b), len(a)) }) {
		if len(v) >= minSecretLength {
			message = strings.ReplaceAll(message, v, "[redacted]")
		}
	}
	return message
}

// sensitiveName matches the names under which other kinds keep what came from a
// Secret that is not in the tree. A last applied configuration holds anything.
var sensitiveName = regexp.MustCompile(`(?i)passw|passphrase|secret|token|credential|(private|access|api|auth).?key|connection.?string|kubeconfig|last-applied`)

// guards reports whether a map's values are not to be shown: it is a Secret,
// perhaps an embedded one, or a named value such as an environment variable.
func guards(m map[string]any) bool {
	name, _ := m["name"].(string)
	key, _ := m["key"].(string)
	return m["kind"] == "Secret" || m["value"] != nil && sensitiveName.MatchString(name+" "+key)
}

// within reports whether any part of a value is not to be shown.
func (s secrets) within(v any) bool {
	switch v := v.(type) {
	case string:
		return s[v] || s.redact(v) != v
	case []any:
		return slices.ContainsFunc(v, s.within)
	case map[string]any:
		for key, item := range v {
			if sensitiveName.MatchString(key) || s.within(item) {
				return true
			}
		}
		// A mere reference to a Secret holds nothing.
		return guards(v) && (v["kind"] != "Secret" || v["data"] != nil || v["stringData"] != nil)
	}
	return false
}
