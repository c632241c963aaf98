package explain

import (
	"regexp"
	"slices"

	"github.com/stillplane/stillplane/internal/redact"
)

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

// holdsSecret reports whether any part of a value is not to be shown.
func holdsSecret(known *redact.Secrets, v any) bool {
	switch v := v.(type) {
	case string:
		return known.In(v)
	case []any:
		return slices.ContainsFunc(v, func(item any) bool { return holdsSecret(known, item) })
	case map[string]any:
		for key, item := range v {
			if sensitiveName.MatchString(key) || holdsSecret(known, item) {
				return true
			}
		}
		// A mere reference to a Secret holds nothing.
		return guards(v) && (v["kind"] != "Secret" || v["data"] != nil || v["stringData"] != nil)
	}
	return false
}
