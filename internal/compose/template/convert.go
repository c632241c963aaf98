package template

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/api/resource"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

type conversion struct{ from, to, format string }

// A conversion reports failure by ok alone, as a parser's error quotes its input.
var conversions = map[conversion]func(any) (out any, ok bool){
	{"string", "int64", "none"}:       parse(func(s string) (int64, error) { return strconv.ParseInt(s, 10, 64) }),
	{"string", "float64", "none"}:     parse(func(s string) (float64, error) { return strconv.ParseFloat(s, 64) }),
	{"string", "bool", "none"}:        parse(strconv.ParseBool),
	{"string", "float64", "quantity"}: parse(parseQuantity),
	{"string", "object", "json"}:      parse(parseJSON[map[string]any]),
	{"string", "array", "json"}:       parse(parseJSON[[]any]),

	{"int64", "string", "none"}:  always(func(n int64) string { return strconv.FormatInt(n, 10) }),
	{"int64", "float64", "none"}: always(func(n int64) float64 { return float64(n) }),
	{"int64", "bool", "none"}:    always(func(n int64) bool { return n == 1 }),

	{"float64", "string", "none"}: always(func(f float64) string { return strconv.FormatFloat(f, 'f', -1, 64) }),
	{"float64", "bool", "none"}:   always(func(f float64) bool { return f == 1 }),
	{"float64", "int64", "none"}: func(in any) (any, bool) {
		f := in.(float64)
		return int64(f), f >= math.MinInt64 && f < math.MaxInt64
	},

	{"bool", "string", "none"}:  always(strconv.FormatBool),
	{"bool", "int64", "none"}:   always(oneIf[int64]),
	{"bool", "float64", "none"}: always(oneIf[float64]),
}

func compileConvert(c v1.ConvertTransform) (transform, error) {
	to, format := c.ToType, cmp.Or(valueOf(c.Format), "none")
	switch to {
	case "":
		return nil, missing("convert.toType", "convert")
	case "int":
		to = "int64"
	case "string", "int64", "float64", "bool", "object", "array":
	default:
		return nil, unknown("convert.toType", to)
	}
	if !slices.Contains([]string{"none", "quantity", "json"}, format) {
		return nil, unknown("convert.format", format)
	}
	return func(in any) (any, error) {
		from := fmt.Sprintf("%T", in)
		if from == to {
			return in, nil
		}
		convert := conversions[conversion{from, to, format}]
		if convert == nil {
			return nil, fmt.Errorf("%s cannot be converted to %s with format %s", typeOf(in), to, format)
		}
		out, ok := convert(in)
		if !ok {
			return nil, fmt.Errorf("the input is %s that is not a valid %s in format %s", typeOf(in), to, format)
		}
		return out, nil
	}, nil
}

func parse[Out any](f func(string) (Out, error)) func(any) (any, bool) {
	return func(in any) (any, bool) {
		out, err := f(in.(string))
		return out, err == nil
	}
}

func always[In, Out any](f func(In) Out) func(any) (any, bool) {
	return func(in any) (any, bool) { return f(in.(In)), true }
}

func oneIf[N int64 | float64](b bool) N {
	if b {
		return 1
	}
	return 0
}

func parseJSON[T any](s string) (T, error) {
	var out T
	err := json.Unmarshal([]byte(s), &out)
	return out, err
}

// ParseQuantity computes ten to the power of the exponent exactly, so an XR's
// "1e-999999999" would occupy a worker for hours. No float64 needs four digits.
var hugeExponent = regexp.MustCompile(`[eE][+-]?0*[1-9][0-9]{3}`)

func parseQuantity(s string) (float64, error) {
	if hugeExponent.MatchString(s) {
		return 0, errors.New("the exponent is out of range")
	}
	q, err := resource.ParseQuantity(s)
	return q.AsApproximateFloat64(), err
}
