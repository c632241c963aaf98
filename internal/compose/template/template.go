// Package template evaluates the resource templates of a Composition in
// Resources mode.
//
// No function modifies its arguments or returns memory that they share. Errors
// name templates, indexes, paths and types, and never a field's value, which
// may be secret.
package template

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// A Template yields one composed resource. It is immutable, and so safe for
// concurrent use.
type Template struct {
	// Name is empty if the template is anonymous. Either all templates of a
	// revision have a name, or none has.
	Name string
	// Index is the template's position in spec.resources.
	Index int

	invalid      error
	base         *unstructured.Unstructured
	fromXR, toXR []patch
	checks       []check
	details      []v1.ConnectionDetail
}

// Load prepares a revision's templates, in order. It fails only if templates
// could not be told apart. A fault in one template, or in a patch set that it
// includes, stays with that template: see Template.Err.
func Load(spec *v1.LegacySpec) ([]*Template, error) {
	if len(spec.Resources) == 0 {
		return nil, errors.New("resources: at least one template is required in Resources mode")
	}
	spec = spec.DeepCopy()
	sets := map[string][]v1.Patch{}
	for _, set := range spec.PatchSets {
		sets[set.Name] = set.Patches
	}

	templates := make([]*Template, len(spec.Resources))
	seen := map[string]int{}
	for i, source := range spec.Resources {
		t := &Template{Name: valueOf(source.Name), Index: i, details: source.ConnectionDetails}
		templates[i] = t
		if (t.Name == "") != (templates[0].Name == "") {
			return nil, fmt.Errorf("resources[%d]: either all templates have a name, or none has", i)
		}
		if first, taken := seen[t.Name]; taken && t.Name != "" {
			return nil, fmt.Errorf("resources[%d]: the name %q is already used by resources[%d]", i, t.Name, first)
		}
		seen[t.Name] = i
		t.invalid = t.wrap(t.compile(source, sets))
	}
	return templates, nil
}

func (t *Template) compile(source v1.ComposedTemplate, sets map[string][]v1.Patch) error {
	var err error
	if t.base, err = parseBase(source.Base.Raw); err != nil {
		return fmt.Errorf("base: %w", err)
	}
	patches, err := compilePatches(source.Patches, sets)
	if err != nil {
		return err
	}
	for _, p := range patches {
		if p.toXR {
			t.toXR = append(t.toXR, p)
		} else {
			t.fromXR = append(t.fromXR, p)
		}
	}
	t.checks, err = compileChecks(source.ReadinessChecks)
	return err
}

func parseBase(raw []byte) (*unstructured.Unstructured, error) {
	base := &unstructured.Unstructured{}
	if json.Unmarshal(raw, &base.Object) != nil {
		return nil, errors.New("it is not a JSON object")
	}
	if base.Object["metadata"] == nil {
		delete(base.Object, "metadata")
	}
	return base, checkObject(base)
}

// checkObject refuses what the accessors of Unstructured would silently
// misread.
func checkObject(o *unstructured.Unstructured) error {
	if o.GetAPIVersion() == "" || o.GetKind() == "" {
		return errors.New("apiVersion and kind must be non-empty strings")
	}
	if metadata, present := o.Object["metadata"]; present {
		if _, ok := metadata.(map[string]any); !ok {
			return fmt.Errorf("metadata is %s, not an object", typeOf(metadata))
		}
	}
	return nil
}

// String is what messages call the template: its name, or "resource <n>",
// counting from 1.
func (t *Template) String() string {
	if t.Name != "" {
		return t.Name
	}
	return fmt.Sprintf("resource %d", t.Index+1)
}

// Err says why the template is invalid, or is nil. Every method of an invalid
// template that can fail returns this error.
func (t *Template) Err() error {
	return t.invalid
}

func (t *Template) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("template %q: %w", t, err)
}

// Render returns the base after the patches that read the XR. The base's own
// name and namespace give way to ref, which is that of the existing resource or
// else empty; patches may set both.
func (t *Template) Render(xr *unstructured.Unstructured, ref types.NamespacedName) (*unstructured.Unstructured, error) {
	if t.invalid != nil {
		return nil, t.invalid
	}
	base := t.base.DeepCopy()
	base.SetName(ref.Name)
	base.SetNamespace(ref.Namespace)
	return t.each(t.fromXR, patch.apply, base, xr)
}

// MergeLive returns what to send for a rendered resource that already exists.
// Patches with a policy and an explicit toFieldPath merge a second time,
// into the live value. So appended elements accumulate, and keepMapValues keeps
// live values.
func (t *Template) MergeLive(rendered, live *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return t.each(t.fromXR, patch.mergeLive, rendered.DeepCopy(), live)
}

// PatchComposite returns the XR after the patches that read the composed
// resource. Either all of them take effect, or none.
func (t *Template) PatchComposite(xr, composed *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return t.each(t.toXR, patch.apply, xr.DeepCopy(), composed)
}

// MergeLiveComposite is MergeLive for an XR that every template has patched.
// Crossplane v1.20 takes the XR's spec and metadata from this result, and its
// status from before it.
func (t *Template) MergeLiveComposite(patched, live *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return t.each(t.toXR, patch.mergeLive, patched.DeepCopy(), live)
}

// each changes target by one step per patch, and returns it.
func (t *Template) each(patches []patch, step func(p patch, target, source map[string]any) error, target, source *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if t.invalid != nil {
		return nil, t.invalid
	}
	for _, p := range patches {
		err := step(p, target.Object, source.Object)
		if err == nil {
			err = checkObject(target)
		}
		if err != nil {
			return nil, t.wrap(fmt.Errorf("%s: %w", p.position, err))
		}
	}
	return target, nil
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

// missing is the error for a field that the chosen type needs.
func missing(field, typ string) error {
	return fmt.Errorf("%s is required for type %s", field, typ)
}

func unknown(field, value string) error {
	return fmt.Errorf("%s %q is not supported", field, value)
}

// typeOf describes a value without giving it away.
func typeOf(v any) string {
	switch v.(type) {
	case nil:
		return "null"
	case string:
		return "a string"
	case bool:
		return "a boolean"
	case int64:
		return "an integer"
	case float64:
		return "a float"
	case []any:
		return "an array"
	case map[string]any:
		return "an object"
	}
	return fmt.Sprintf("a %T", v)
}
