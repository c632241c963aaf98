package template

import (
	"cmp"
	"fmt"

	"github.com/crossplane/crossplane-runtime/v2/pkg/fieldpath"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

type check struct {
	passes func(*fieldpath.Paved) (bool, error)
	// standard marks the test for Ready=True.
	standard bool
}

// Ready reports whether a composed resource passes all readiness checks.
func (t *Template) Ready(composed *unstructured.Unstructured) (bool, error) {
	if t.invalid != nil {
		return false, t.invalid
	}
	for i, c := range t.checks {
		passed, err := c.passes(fieldpath.Pave(composed.Object))
		if err != nil && !fieldpath.IsNotFound(err) {
			return false, t.wrap(fmt.Errorf("readinessChecks[%d]: %w", i, err))
		}
		if err != nil || !passed {
			return false, nil
		}
	}
	return true, nil
}

// DefaultReadiness reports whether the template leaves readiness to the
// default: it has no checks, or only the one that the CRD fills in.
func (t *Template) DefaultReadiness() bool {
	return len(t.checks) == 1 && t.checks[0].standard
}

func compileChecks(sources []v1.ReadinessCheck) ([]check, error) {
	if len(sources) == 0 {
		return []check{conditionCheck(v1.MatchCondition{})}, nil
	}
	checks := make([]check, len(sources))
	for i, source := range sources {
		var err error
		if checks[i], err = compileCheck(source); err != nil {
			return nil, fmt.Errorf("readinessChecks[%d]: %w", i, err)
		}
	}
	return checks, nil
}

func compileCheck(source v1.ReadinessCheck) (check, error) {
	var c check
	path := source.FieldPath
	switch source.Type {
	case "None":
		return check{passes: func(*fieldpath.Paved) (bool, error) { return true, nil }}, nil
	case "MatchCondition":
		return conditionCheck(valueOf(source.MatchCondition)), nil
	case "NonEmpty":
		c.passes = func(o *fieldpath.Paved) (bool, error) {
			_, err := o.GetValue(path)
			return true, err
		}
	case "MatchString":
		if source.MatchString == "" {
			return c, missing("a matchString that is not empty", source.Type)
		}
		c = fieldCheck((*fieldpath.Paved).GetString, path, source.MatchString)
	case "MatchInteger":
		if source.MatchInteger == 0 {
			return c, missing("a matchInteger other than 0", source.Type)
		}
		c = fieldCheck((*fieldpath.Paved).GetInteger, path, source.MatchInteger)
	case "MatchTrue", "MatchFalse":
		c = fieldCheck((*fieldpath.Paved).GetBool, path, source.Type == "MatchTrue")
	default:
		return c, unknown("type", source.Type)
	}
	if path == "" {
		return c, missing("fieldPath", source.Type)
	}
	return c, nil
}

func fieldCheck[T comparable](get func(*fieldpath.Paved, string) (T, error), path string, want T) check {
	return check{passes: func(o *fieldpath.Paved) (bool, error) {
		got, err := get(o, path)
		return got == want, err
	}}
}

func conditionCheck(m v1.MatchCondition) check {
	typ, want := cmp.Or(string(m.Type), "Ready"), cmp.Or(string(m.Status), "True")
	return check{
		standard: typ == "Ready" && want == "True",
		passes: func(o *fieldpath.Paved) (bool, error) {
			value, _ := o.GetValue("status.conditions")
			conditions, _ := value.([]any)
			for _, element := range conditions {
				if condition, _ := element.(map[string]any); condition["type"] == typ {
					return condition["status"] == want, nil
				}
			}
			return want == "Unknown", nil
		},
	}
}
