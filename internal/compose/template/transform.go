package template

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"

	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// maxText is the most that an API server accepts in one request. Without a
// limit, a chain of transforms could double a string until memory ran out.
const maxText = 3 << 20

// A transform takes and returns a JSON value. It does not modify its input, and
// the caller must not modify its result.
type transform func(any) (any, error)

func compileTransform(t v1.Transform) (transform, error) {
	switch t.Type {
	case "math":
		return compileMath(valueOf(t.Math))
	case "map":
		return compileMap(t.Map)
	case "match":
		return compileMatch(valueOf(t.Match))
	case "string":
		return compileString(valueOf(t.String))
	case "convert":
		return compileConvert(valueOf(t.Convert))
	}
	return nil, unknown("type", t.Type)
}

func checkResult(value any) error {
	if s, ok := value.(string); ok && len(s) > maxText {
		return fmt.Errorf("the result is longer than %d bytes", maxText)
	}
	if f, ok := value.(float64); ok && (math.IsNaN(f) || math.IsInf(f, 0)) {
		return errors.New("the result is not a finite number")
	}
	return nil
}

func wrongInput(got any, want string) error {
	return fmt.Errorf("the input is %s, not %s", typeOf(got), want)
}

func compileMath(m v1.MathTransform) (transform, error) {
	switch typ := cmp.Or(m.Type, "Multiply"); {
	case typ == "Multiply" && m.Multiply == nil:
		return nil, missing("math.multiply", typ)
	case typ == "Multiply":
		return func(in any) (any, error) { return multiply(in, *m.Multiply) }, nil
	case typ == "ClampMin" && m.ClampMin == nil:
		return nil, missing("math.clampMin", typ)
	case typ == "ClampMin":
		return func(in any) (any, error) { return clamp(in, *m.ClampMin, -1) }, nil
	case typ == "ClampMax" && m.ClampMax == nil:
		return nil, missing("math.clampMax", typ)
	case typ == "ClampMax":
		return func(in any) (any, error) { return clamp(in, *m.ClampMax, +1) }, nil
	}
	return nil, unknown("math.type", m.Type)
}

func multiply(in any, factor int64) (any, error) {
	switch n := in.(type) {
	case float64:
		return n * float64(factor), nil
	case int64:
		product := n * factor
		if n != 0 && product/n != factor || n == -1 && factor == math.MinInt64 {
			return nil, errors.New("the product does not fit in 64 bits")
		}
		return product, nil
	}
	return nil, wrongInput(in, "a number")
}

// clamp returns bound if the truncated input lies on that side of it.
func clamp(in any, bound int64, side int) (any, error) {
	var order int
	switch n := in.(type) {
	case float64:
		order = cmp.Compare(math.Trunc(n), float64(bound))
	case int64:
		order = cmp.Compare(n, bound)
	default:
		return nil, wrongInput(in, "a number")
	}
	if order == side {
		return bound, nil
	}
	return in, nil
}

// decode gives every number as a float, which Compositions rely on in a
// following format or conversion.
func decode(field string, j extv1.JSON) (any, error) {
	var value any
	if len(j.Raw) > 0 && json.Unmarshal(j.Raw, &value) != nil {
		return nil, fmt.Errorf("%s is not valid JSON", field)
	}
	return value, nil
}

func compileMap(table map[string]extv1.JSON) (transform, error) {
	if len(table) == 0 {
		return nil, missing("a map with at least one entry", "map")
	}
	return func(in any) (any, error) {
		key, ok := in.(string)
		if !ok {
			return nil, wrongInput(in, "a string")
		}
		result, found := table[key]
		if !found {
			return nil, errors.New("the input is not a key of the map")
		}
		return decode("the map's entry", result)
	}, nil
}

func compileMatch(m v1.MatchTransform) (transform, error) {
	if len(m.Patterns) == 0 {
		return nil, missing("at least one of match.patterns", "match")
	}
	if m.FallbackTo != "" && m.FallbackTo != "Value" && m.FallbackTo != "Input" {
		return nil, unknown("match.fallbackTo", m.FallbackTo)
	}
	tests := make([]func(string) bool, len(m.Patterns))
	for i, p := range m.Patterns {
		var err error
		if tests[i], err = compilePattern(p); err != nil {
			return nil, fmt.Errorf("match.patterns[%d]: %w", i, err)
		}
	}
	return func(in any) (any, error) {
		s, ok := in.(string)
		if !ok {
			return nil, wrongInput(in, "a string")
		}
		for i, matches := range tests {
			if matches(s) {
				return decode("the pattern's result", m.Patterns[i].Result)
			}
		}
		if m.FallbackTo != "Input" {
			return decode("match.fallbackValue", m.FallbackValue)
		}
		if len(m.FallbackValue.Raw) > 0 {
			return nil, errors.New("match.fallbackValue cannot be set when match.fallbackTo is Input")
		}
		return in, nil
	}, nil
}

func compilePattern(p v1.MatchPattern) (func(string) bool, error) {
	switch typ := cmp.Or(p.Type, "literal"); {
	case typ == "literal" && p.Literal == nil, typ == "regexp" && p.Regexp == nil:
		return nil, missing(typ, typ)
	case typ == "literal":
		return func(s string) bool { return s == *p.Literal }, nil
	case typ == "regexp":
		re, err := regexp.Compile(*p.Regexp)
		if err != nil {
			return nil, err
		}
		return re.MatchString, nil
	}
	return nil, unknown("type", p.Type)
}
