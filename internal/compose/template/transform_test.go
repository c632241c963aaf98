package template

import (
	"fmt"
	"math"
	"testing"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

type (
	list    = []any
	mapping = map[string]any
	// fails is the text of an error, in place of a result.
	fails string
)

func of(typ, fields string) string { return fmt.Sprintf("{type: %s, %[1]s: {%s}}", typ, fields) }

func stringTo(conversion string) string { return of("string", "type: Convert, convert: "+conversion) }

func convertTo(typ string) string { return of("convert", "toType: "+typ) }

const patterns = "patterns: [{literal: eu, result: 1}, {type: regexp, regexp: 'u', result: {a: b}}, {type: literal, literal: us, result: late}], "

var transformCases = []struct {
	transform string
	in, want  any
}{
	{of("math", "multiply: 3"), int64(-2), int64(-6)},
	{of("math", "type: Multiply, multiply: 3"), 0.5, 1.5},
	{of("math", "multiply: 0"), int64(0), int64(0)},
	{of("math", "multiply: 2"), int64(math.MaxInt64), fails("does not fit")},
	{of("math", "multiply: -1"), int64(math.MinInt64), fails("does not fit")},
	{of("math", "multiply: 2"), math.MaxFloat64, fails("not a finite number")},
	{of("math", "multiply: 2"), secret, fails("a string, not a number")},
	{of("math", "type: ClampMin, clampMin: 2"), int64(1), int64(2)},
	{of("math", "type: ClampMin, clampMin: 2"), int64(3), int64(3)},
	{of("math", "type: ClampMin, clampMin: 2"), 1.9, int64(2)},
	{of("math", "type: ClampMin, clampMin: 0"), -0.5, -0.5},
	{of("math", "type: ClampMax, clampMax: 2"), int64(3), int64(2)},
	{of("math", "type: ClampMax, clampMax: 2"), 2.9, 2.9},
	{of("math", "type: ClampMax, clampMax: 2"), 1e300, int64(2)},
	{of("math", "type: ClampMax, clampMax: 2"), nil, fails("null, not a number")},

	{of("map", "a: b"), "a", "b"},
	{of("map", "a: 1"), "a", 1.0},
	{of("map", "a: {b: [true, null]}"), "a", mapping{"b": list{true, nil}}},
	{of("map", "a: b"), secret, fails("not a key of the map")},
	{of("map", "'1': b"), int64(1), fails("an integer, not a string")},

	{of("match", patterns), "eu", 1.0},
	{of("match", patterns), "us", mapping{"a": "b"}},
	{of("match", patterns), "e", nil},
	{of("match", patterns+"fallbackValue: 2"), "e", 2.0},
	{of("match", patterns+"fallbackTo: Input"), "e", "e"},
	{of("match", patterns+"fallbackTo: Input, fallbackValue: null"), "e", "e"},
	{of("match", patterns+"fallbackTo: Input, fallbackValue: 2"), "e", fails("cannot be set when")},
	{of("match", patterns+"fallbackTo: Input, fallbackValue: 2"), "eu", 1.0},
	{of("match", patterns), list{secret}, fails("an array, not a string")},

	{of("string", "fmt: 'db-%s'"), "a", "db-a"},
	{of("string", "type: Format, fmt: '%03d'"), int64(7), "007"},
	{of("string", "fmt: '%d'"), 1.0, "%!d(float64=1)"},
	{of("string", "type: TrimPrefix, trim: a"), "aaba", "aba"},
	{of("string", "type: TrimSuffix, trim: '0'"), int64(100), "10"},
	{of("string", "type: Regexp, regexp: {match: '(\\d+)-(\\d+)'}"), "a12-34b", "12-34"},
	{of("string", "type: Regexp, regexp: {match: '(\\d+)\\.(\\d+)', group: 2}"), 1.25, "25"},
	{of("string", "type: Regexp, regexp: {match: '^x'}"), secret, fails("does not match")},
	{of("string", "type: Regexp, regexp: {match: '(h)', group: 2}"), secret, fails("no group 2")},
	{of("string", "type: Regexp, regexp: {match: '(h)', group: -1}"), secret, fails("no group -1")},
	{of("string", "type: Join, join: {separator: ', '}"), list{"a", int64(1), true}, "a, 1, true"},
	{of("string", "type: Join, join: {separator: ','}"), list{}, ""},
	{of("string", "type: Join, join: {separator: ','}"), secret, fails("not an array")},

	{stringTo("ToUpper"), true, "TRUE"},
	{stringTo("ToLower"), "ÀB", "àb"},
	{stringTo("ToBase64"), "???>", "Pz8/Pg=="},
	{stringTo("FromBase64"), "Pz8/Pg==", "???>"},
	{stringTo("FromBase64"), secret, fails("not base64")},
	{stringTo("ToJson"), "a", `"a"`},
	{stringTo("ToJson"), mapping{"b": int64(1), "a": list{"<"}}, `{"a":["\u003c"],"b":1}`},
	{stringTo("ToSha1"), "abc", "a9993e364706816aba3e25717850c26c9cd0d89d"},
	{stringTo("ToSha256"), "abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"},
	{stringTo("ToSha256"), mapping{}, "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"},
	{stringTo("ToSha512"), "abc", "ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f"},
	{stringTo("ToAdler32"), "abc", "38600999"},

	{convertTo("string"), "a", "a"},
	{convertTo("int"), int64(1), int64(1)},
	{convertTo("float64, format: quantity"), 0.5, 0.5},
	{convertTo("int"), "010", int64(10)},
	{convertTo("int64"), secret, fails("not a valid int64")},
	{convertTo("int64"), -1.9, int64(-1)},
	{convertTo("int64"), 1e19, fails("not a valid int64")},
	{convertTo("int64"), true, int64(1)},
	{convertTo("float64"), "1e3", 1000.0},
	{convertTo("float64"), "NaN", fails("not a finite number")},
	{convertTo("float64"), secret, fails("not a valid float64")},
	{convertTo("float64"), int64(2), 2.0},
	{convertTo("float64"), false, 0.0},
	{convertTo("bool"), "T", true},
	{convertTo("bool"), secret, fails("not a valid bool")},
	{convertTo("bool"), int64(1), true},
	{convertTo("bool"), int64(2), false},
	{convertTo("bool"), 1.0, true},
	{convertTo("bool"), 1.5, false},
	{convertTo("string"), int64(-3), "-3"},
	{convertTo("string"), 1e21, "1000000000000000000000"},
	{convertTo("string"), 0.1, "0.1"},
	{convertTo("string"), true, "true"},
	{convertTo("float64, format: quantity"), "1Ki", 1024.0},
	{convertTo("float64, format: quantity"), "500m", 0.5},
	{convertTo("float64, format: quantity"), secret, fails("in format quantity")},
	{convertTo("float64, format: quantity"), "1e-999999999", fails("in format quantity")},
	{convertTo("int, format: quantity"), "1", fails("cannot be converted")},
	{convertTo("object, format: json"), `{"a": 1}`, mapping{"a": 1.0}},
	{convertTo("array, format: json"), `["a"]`, list{"a"}},
	{convertTo("array, format: json"), `{"a": "` + secret + `"}`, fails("not a valid array")},
	{convertTo("object"), "{}", fails("with format none")},
	{convertTo("object"), mapping{"a": secret}, fails("an object cannot be converted")},
	{convertTo("string"), nil, fails("null cannot be converted")},
}

func TestTransforms(t *testing.T) {
	for _, tc := range transformCases {
		t.Run(fmt.Sprint(tc.transform, tc.in), func(t *testing.T) {
			compiled, err := compileTransform(fromYAML[v1.Transform](t, tc.transform))
			failed(t, err, "")
			got, err := patch{transforms: []transform{compiled}}.evaluate([]any{tc.in})
			if want, _ := tc.want.(fails); !failed(t, err, string(want)) {
				equal(t, got, tc.want)
			}
		})
	}
}

func TestInvalidTransforms(t *testing.T) {
	for transform, want := range map[string]string{
		"{type: lua}":     `type "lua" is not supported`,
		"{type: math}":    "math.multiply is required",
		"{type: map}":     "at least one entry",
		"{type: match}":   "match.patterns",
		"{type: string}":  "string.fmt is required",
		"{type: convert}": "convert.toType is required",

		of("math", "type: ClampMin, clampMax: 1"): "math.clampMin is required",
		of("math", "type: ClampMax, clampMin: 1"): "math.clampMax is required",
		of("math", "type: Add"):                   `math.type "Add"`,
		of("map", ""):                             "at least one entry",

		of("match", "patterns: [{literal: a}, {regexp: a}]"):   "match.patterns[1]: literal is required",
		of("match", "patterns: [{type: regexp, literal: a}]"):  "match.patterns[0]: regexp is required",
		of("match", "patterns: [{type: regexp, regexp: '('}]"): "match.patterns[0]: error parsing regexp",
		of("match", "patterns: [{type: glob}]"):                `type "glob"`,
		of("match", patterns+"fallbackTo: Error"):              `match.fallbackTo "Error"`,

		of("string", "type: TrimPrefix"):                   "string.trim is required",
		of("string", "type: Join"):                         "string.join is required",
		of("string", "type: Convert"):                      "string.convert is required",
		of("string", "type: Regexp"):                       "string.regexp.match is required",
		of("string", "type: Regexp, regexp: {match: '('}"): "string.regexp.match: error parsing regexp",
		of("string", "type: Replace"):                      `string.type "Replace"`,
		stringTo("ToMd5"):                                  `string.convert "ToMd5"`,
		convertTo("float"):                                 `convert.toType "float"`,
		convertTo("object, format: yaml"):                  `convert.format "yaml"`,
	} {
		t.Run(transform, func(t *testing.T) {
			_, err := compileTransform(fromYAML[v1.Transform](t, transform))
			failed(t, err, want)
		})
	}
}
