package swap

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	h "github.com/stillplane/stillplane/test/harness"
)

// A snapshot has every object that core could write, by "Kind.group namespace/name".
type snapshot map[string]h.Object

func (c *cluster) snapshot() snapshot {
	const rbac, admission = "rbac.authorization.k8s.io/v1", "admissionregistration.k8s.io/v1"
	s := snapshot{}
	add := func(k h.Kind, objects []h.Object) {
		for _, o := range objects {
			// The garbage collector gets to what an edit has deleted in its own time.
			if !o.Deleting() && !orphan(o) {
				s[key(k.GroupKind(), o.Str("metadata.namespace"), o.Name())] = o
			}
		}
	}
	kinds := []h.Kind{
		c.global("v1", "Secret"), c.global("v1", "ConfigMap"), c.global("v1", "Service"), c.global("v1", "ServiceAccount"), c.global("apps/v1", "Deployment"),
		c.global(rbac, "ClusterRole"), c.global(rbac, "ClusterRoleBinding"),
		c.global(admission, "ValidatingWebhookConfiguration"), c.global(admission, "MutatingWebhookConfiguration"),
	}
	crds := c.CRDs().List()
	for _, crd := range crds {
		stored := crd.List("spec.versions")[slices.IndexFunc(crd.List("spec.versions"), func(v h.Object) bool { return v["storage"] == true })]
		k := c.global(crd.Str("spec.group")+"/"+stored.Str("name"), crd.Str("spec.names.kind"))
		k.Plural = crd.Str("spec.names.plural")
		kinds = append(kinds, k)
		if strings.HasSuffix(k.Group(), ".crossplane.io") {
			// Each init installs its own schemas, and how they differ is beside the point.
			crd["schema"] = fmt.Sprintf("%.6x", sha256.Sum256([]byte(h.JSON([]any{crd["spec"], crd.Get("metadata.annotations"), crd.Get("metadata.labels")}))))
			crd["metadata"], crd["spec"], crd["status"] = map[string]any{"name": crd.Name(), "uid": crd.UID()}, nil, nil
		}
	}
	add(c.CRDs(), crds)
	for _, k := range kinds {
		add(k, k.List())
	}
	return s
}

// orphan picks out the connection Secrets of spares, which outlive them a while.
func orphan(o h.Object) bool {
	return o.Str("kind") == "Secret" && strings.HasPrefix(o.Str("metadata.ownerReferences[0].name"), "spare-")
}

func key(groupKind, namespace, name string) string {
	return groupKind + " " + strings.TrimPrefix(namespace+"/"+name, "/")
}

// Paths of a change to a whole object.
const (
	created  = "(created)"
	deleted  = "(deleted)"
	replaced = "(replaced)"
)

// managedFields, like resourceVersion, is no part of what an object says.
const managedFields = "metadata.managedFields"

// A change is one difference between two snapshots.
type change struct {
	key, path     string
	before, after string
	// object is the later one, unless it was deleted.
	object h.Object
}

func (ch change) String() string {
	if ch.before == ch.after {
		return ch.key + " " + ch.path
	}
	return fmt.Sprintf("%s %s: %.300s -> %.300s", ch.key, ch.path, ch.before, ch.after)
}

// changesTo lists each field that differs in a later snapshot.
func (s snapshot) changesTo(later snapshot) (changes []change) {
	for _, key := range union(s, later) {
		switch a, b := s[key], later[key]; {
		case a == nil:
			changes = append(changes, change{key: key, path: created, object: b})
		case b == nil:
			changes = append(changes, change{key: key, path: deleted, object: a})
		case a.UID() != b.UID():
			changes = append(changes, change{key: key, path: replaced, object: b})
		default:
			compare("", map[string]any(a), map[string]any(b), func(path string, before, after any) {
				changes = append(changes, change{key: key, path: path, before: h.JSON(before), after: h.JSON(after), object: b})
			})
		}
	}
	return changes
}

func compare(path string, a, b any, differs func(path string, a, b any)) {
	if path == "metadata.resourceVersion" || path == managedFields || h.JSON(a) == h.JSON(b) {
		return
	}
	x, y := fields(path, a), fields(path, b)
	whole := path != "metadata.labels" && path != "metadata.annotations" && (x == nil || y == nil)
	if whole || h.JSON(x) == h.JSON(y) {
		differs(path, a, b)
		return
	}
	for _, name := range union(x, y) {
		compare(strings.TrimPrefix(path+"."+name, "."), x[name], y[name], differs)
	}
}

// fields returns a map's fields, or a list's items: conditions by type, and
// others by index.
func fields(path string, v any) map[string]any {
	items, isList := v.([]any)
	if !isList {
		m, _ := v.(map[string]any)
		return m
	}
	m := map[string]any{}
	for i, item := range items {
		if condition, ok := item.(map[string]any); ok && path == "status.conditions" {
			m[h.Object(condition).Str("type")] = item
		} else {
			m[fmt.Sprint(i)] = item
		}
	}
	return m
}

func union[V any](a, b map[string]V) []string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}
