package harness

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/crossplane/crossplane-runtime/v2/pkg/fieldpath"
	"k8s.io/utils/lru"
	"sigs.k8s.io/yaml"
)

// An Object is a Kubernetes object, or part of one. Nil means that it is absent.
// Paths are written as in spec.tags[0].key or metadata.labels[a.io/b].
type Object map[string]any

// parse formats and reads YAML. It does not end the test, as functions and
// providers call it from their own goroutines.
func (e *Env) parse(format string, args ...any) Object {
	text := fmt.Sprintf(format, args...)
	var o Object
	data, err := toJSON(text)
	if err == nil {
		err = json.Unmarshal(data, &o)
	}
	if err != nil {
		e.T.Errorf("the test's YAML is wrong: %v\n%s", err, text)
	}
	if o == nil {
		return Object{}
	}
	return o
}

// recent keeps functions and providers from parsing the same YAML on every call,
// with the CPU that a benchmark's core has to share.
var recent = lru.New(256)

func toJSON(text string) ([]byte, error) {
	cached, _ := recent.Get(text)
	if data, ok := cached.([]byte); ok {
		return data, nil
	}
	data, err := yaml.YAMLToJSONStrict([]byte(text))
	if err == nil {
		recent.Add(text, data)
	}
	return data, err
}

// JSON returns a value as JSON, which can stand anywhere in YAML.
func JSON(v any) string {
	data, err := json.Marshal(v)
	if err != nil {
		return err.Error()
	}
	return string(data)
}

// Get returns the value at a path, or nil.
func (o Object) Get(path string) any {
	v, err := fieldpath.Pave(o).GetValue(path)
	if err != nil {
		return nil
	}
	return v
}

// Str returns the string at a path, or "".
func (o Object) Str(path string) string {
	s, _ := o.Get(path).(string)
	return s
}

// Int returns the number at a path, or 0.
func (o Object) Int(path string) int {
	switch n := o.Get(path).(type) {
	case int64:
		return int(n)
	case float64:
		return int(n)
	}
	return 0
}

// List returns the objects in the list at a path.
func (o Object) List(path string) []Object {
	items, _ := o.Get(path).([]any)
	out := make([]Object, len(items))
	for i, item := range items {
		out[i], _ = item.(map[string]any)
	}
	return out
}

// Name returns metadata.name.
func (o Object) Name() string { return o.Str("metadata.name") }

// UID returns metadata.uid.
func (o Object) UID() string { return o.Str("metadata.uid") }

// ResourceName returns the name that a composed resource has in its pipeline.
func (o Object) ResourceName() string {
	return o.Str("metadata.annotations[crossplane.io/composition-resource-name]")
}

// Deleting reports whether the object's deletion has begun.
func (o Object) Deleting() bool { return o.Get("metadata.deletionTimestamp") != nil }

// Condition returns the condition of a type.
func (o Object) Condition(conditionType string) Object {
	for _, c := range o.List("status.conditions") {
		if c.Str("type") == conditionType {
			return c
		}
	}
	return nil
}

// Is reports whether the object passes the checks.
func (o Object) Is(checks ...Check) bool { return o.Check(checks...) == nil }

// Check returns why the object fails the checks. An absent one always does.
func (o Object) Check(checks ...Check) error {
	if o == nil {
		return errors.New("the object does not exist")
	}
	for _, check := range checks {
		if err := check(o); err != nil {
			return fmt.Errorf("%s %s: %w", o.Str("kind"), o.Name(), err)
		}
	}
	return nil
}

func (o Object) describeConditions() string {
	var b strings.Builder
	for _, c := range o.List("status.conditions") {
		fmt.Fprintf(&b, "\n  %s=%s %s (generation %d) %.600s", c.Str("type"), c.Str("status"), c.Str("reason"), c.Int("observedGeneration"), c.Str("message"))
	}
	return b.String()
}
