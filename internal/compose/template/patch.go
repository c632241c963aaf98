package template

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/crossplane/crossplane-runtime/v2/pkg/fieldpath"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// ErrRequired is wrapped by the error of a patch whose source is absent and
// Required. It often just means that another resource is not there yet.
var ErrRequired = errors.New("a required field is absent")

const typePatchSet = "PatchSet"

type patch struct {
	// position is where the author wrote the patch, before sets were expanded.
	position string
	toXR     bool

	from       []string
	required   bool
	combine    *v1.Combine
	transforms []transform

	to         string
	mergesLive bool
	merge      *fieldpath.MergeOptions
}

// compilePatches puts each set's patches in the place of the patch that names it.
func compilePatches(sources []v1.Patch, sets map[string][]v1.Patch) ([]patch, error) {
	var out []patch
	for i, source := range sources {
		position := fmt.Sprintf("patches[%d]", i)
		members := []v1.Patch{source}
		if source.Type == typePatchSet {
			if source.PatchSetName == nil {
				return nil, fmt.Errorf("%s: %w", position, missing("patchSetName", typePatchSet))
			}
			var exists bool
			if members, exists = sets[*source.PatchSetName]; !exists {
				return nil, fmt.Errorf("%s: there is no patch set %q", position, *source.PatchSetName)
			}
		}
		for j, member := range members {
			p, err := compilePatch(member)
			p.position = position
			if source.Type == typePatchSet {
				p.position += fmt.Sprintf(": patch set %q: patches[%d]", *source.PatchSetName, j)
			}
			if err != nil {
				return nil, fmt.Errorf("%s: %w", p.position, err)
			}
			out = append(out, p)
		}
	}
	return out, nil
}

// compilePatch checks no more than Crossplane v1.20 did in advance. A fault
// such as a malformed toFieldPath shows only once the source exists, and until
// then the template must keep working.
func compilePatch(source v1.Patch) (patch, error) {
	typ := cmp.Or(source.Type, "FromCompositeFieldPath")
	p := patch{
		toXR:       typ == "ToCompositeFieldPath" || typ == "CombineToComposite",
		to:         valueOf(cmp.Or(source.ToFieldPath, source.FromFieldPath)),
		mergesLive: source.ToFieldPath != nil && source.Policy != nil,
	}
	switch typ {
	case "FromCompositeFieldPath", "ToCompositeFieldPath":
		if source.FromFieldPath == nil {
			return p, missing("fromFieldPath", typ)
		}
		p.from = []string{*source.FromFieldPath}
	case "CombineFromComposite", "CombineToComposite":
		if source.Combine == nil || len(source.Combine.Variables) == 0 {
			return p, missing("combine.variables", typ)
		}
		if source.ToFieldPath == nil {
			return p, missing("toFieldPath", typ)
		}
		p.combine = source.Combine
		for _, v := range source.Combine.Variables {
			p.from = append(p.from, v.FromFieldPath)
		}
	case typePatchSet:
		return p, errors.New("a patch set cannot include another")
	default:
		return p, unknown("type", typ)
	}

	policy := valueOf(source.Policy)
	p.merge = (*fieldpath.MergeOptions)(policy.MergeOptions)
	switch from := valueOf(policy.FromFieldPath); from {
	case "Required":
		p.required = true
	case "Optional", "":
	default:
		return p, unknown("policy.fromFieldPath", from)
	}

	for i, t := range source.Transforms {
		compiled, err := compileTransform(t)
		if err != nil {
			return p, fmt.Errorf("transforms[%d]: %w", i, err)
		}
		p.transforms = append(p.transforms, compiled)
	}
	return p, nil
}

func (p patch) apply(target, source map[string]any) error {
	inputs := make([]any, len(p.from))
	for i, path := range p.from {
		var err error
		switch inputs[i], err = fieldpath.Pave(source).GetValue(path); {
		case err == nil:
		case !fieldpath.IsNotFound(err):
			return fmt.Errorf("cannot read %s: %w", path, err)
		case p.required:
			return fmt.Errorf("%w: %s", ErrRequired, path)
		default:
			return nil
		}
	}
	value, err := p.evaluate(inputs)
	if err != nil {
		return err
	}
	if err := p.write(fieldpath.Pave(target), value); err != nil {
		return fmt.Errorf("cannot write %s: %w", p.to, err)
	}
	return nil
}

func (p patch) evaluate(inputs []any) (any, error) {
	value := inputs[0]
	switch {
	case p.combine == nil:
	case p.combine.Strategy != "string":
		return nil, unknown("combine.strategy", p.combine.Strategy)
	case p.combine.String == nil:
		return nil, errors.New("combine.string is required for strategy string")
	default:
		value = fmt.Sprintf(p.combine.String.Format, inputs...)
	}
	for i, t := range p.transforms {
		var err error
		if value, err = t(value); err == nil {
			err = checkResult(value)
		}
		if err != nil {
			return nil, fmt.Errorf("transforms[%d]: %w", i, err)
		}
	}
	return value, nil
}

func (p patch) write(target *fieldpath.Paved, value any) error {
	if p.combine != nil {
		return target.SetValue(p.to, value)
	}
	if !strings.Contains(p.to, "[*]") {
		return mergeAt(target, p.to, value, p.merge)
	}
	paths, err := target.ExpandWildcards(p.to)
	if err != nil {
		// The library's text depends on map order, and so would a condition.
		return errors.New("the path is malformed, or does not fit the object")
	}
	if len(paths) == 0 {
		return errors.New("the wildcard matches no existing field")
	}
	slices.Sort(paths)
	for _, path := range paths {
		if err := mergeAt(target, path, value, p.merge); err != nil {
			return err
		}
	}
	return nil
}
