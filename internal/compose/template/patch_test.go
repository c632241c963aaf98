package template

import (
	"reflect"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
)

const (
	copyPatch    = "type: FromCompositeFieldPath, "
	combinePatch = "type: CombineFromComposite, toFieldPath: out, combine: {strategy: string, string: {fmt: '%s-%d'}, variables: [{fromFieldPath: a}, {fromFieldPath: b}]}, "
	required     = "policy: {fromFieldPath: Required}"
)

func merging(options string) string {
	return copyPatch + "fromFieldPath: a, toFieldPath: a, policy: {mergeOptions: {" + options + "}}"
}

var reverse = strings.NewReplacer("FromComposite", "ToComposite")

var patchCases = map[string]struct{ patch, source, target, want, err string }{
	"same path by default": {patch: copyPatch + "fromFieldPath: a.b", source: "a: {b: 1, c: 2}", want: "a: {b: 1}"},
	"creates the way":      {patch: copyPatch + "fromFieldPath: 'a[0]', toFieldPath: 'b[1][c.d/e]'", source: "a: [v]", want: "b: [null, {c.d/e: v}]"},
	"null is a value":      {patch: copyPatch + "fromFieldPath: a", source: "a: null", target: "a: 1", want: "a: null"},
	"absent":               {patch: copyPatch + "fromFieldPath: a.b", target: "a: 1", want: "a: 1"},
	"absent element":       {patch: copyPatch + "fromFieldPath: 'a[1]', policy: {fromFieldPath: Optional}", source: "a: [1]"},
	"absent and required":  {patch: copyPatch + "fromFieldPath: a.b, " + required, err: "a required field is absent: a.b"},
	"unreadable":           {patch: copyPatch + "fromFieldPath: a.b", source: "a: " + secret, err: "cannot read a.b: a: not an object"},
	"unwritable":           {patch: copyPatch + "fromFieldPath: a, toFieldPath: b.c", source: "a: " + secret, target: "b: " + secret, err: "cannot write b.c"},
	"malformed path":       {patch: copyPatch + "fromFieldPath: a, toFieldPath: 'b..c'", source: "a: 1", err: "cannot write b..c"},
	"malformed but idle":   {patch: copyPatch + "fromFieldPath: a, toFieldPath: 'b..c'"},
	"huge index":           {patch: copyPatch + "fromFieldPath: a, toFieldPath: 'b[999999999]'", source: "a: 1", err: "greater than max"},
	"ruins the object":     {patch: copyPatch + "fromFieldPath: a, toFieldPath: metadata", source: "a: " + secret, err: "metadata is a string"},
	"transforms in order": {
		patch:  copyPatch + "fromFieldPath: a, transforms: [{type: math, math: {multiply: 2}}, {type: string, string: {fmt: '%dGi'}}]",
		source: "a: 4", want: "a: 8Gi",
	},
	"failing transform": {
		patch:  copyPatch + "fromFieldPath: a, transforms: [{type: string, string: {fmt: '%s'}}, {type: math, math: {multiply: 2}}]",
		source: "a: " + secret, err: "transforms[1]: the input is a string, not a number",
	},
	"endless growth": {
		patch:  copyPatch + "fromFieldPath: a, transforms: [" + strings.Repeat("{type: string, string: {fmt: '%[1]s%[1]s'}},", 64) + "]",
		source: "a: " + secret, err: "transforms[18]: the result is longer than",
	},

	"combine":              {patch: combinePatch + "transforms: [{type: string, string: {type: Convert, convert: ToUpper}}]", source: "a: v, b: 1", want: "out: V-1"},
	"combine one absent":   {patch: combinePatch, source: "a: v"},
	"combine required":     {patch: combinePatch + required, source: "a: v", err: "absent: b"},
	"combine never merges": {patch: combinePatch + "policy: {mergeOptions: {keepMapValues: true}}", source: "a: v, b: 1", target: "out: old", want: "out: v-1"},
	"combine has no wildcard": {
		patch: strings.Replace(combinePatch, "out", "'out[*]'", 1), source: "a: v, b: 1", target: "out: {c: 1}", want: "out: {c: 1, '*': v-1}",
	},
	"combine without format": {patch: strings.Replace(combinePatch, "string: {fmt: '%s-%d'}, ", "", 1), source: "a: v, b: 1", err: "combine.string is required"},

	"wildcard": {
		patch: copyPatch + "fromFieldPath: a, toFieldPath: 'b[*].c'", source: "a: 9", target: "b: [{c: 1}, {d: 2}, {c: 3}]", want: "b: [{c: 9}, {d: 2}, {c: 9}]",
	},
	"wildcard over a map merges": {
		patch:  copyPatch + "fromFieldPath: a, toFieldPath: 'b[*]', policy: {mergeOptions: {appendSlice: true}}",
		source: "a: [1, 2]", target: "b: {c: [1], d: [2]}", want: "b: {c: [1, 2], d: [2, 1]}",
	},
	"wildcard without match": {patch: copyPatch + "fromFieldPath: a, toFieldPath: 'b[*].c'", source: "a: 9", target: "b: []", err: "matches no existing field"},
	"wildcard on a scalar":   {patch: copyPatch + "fromFieldPath: a, toFieldPath: 'b[*]'", source: "a: 9", target: "b: " + secret, err: "does not fit"},

	"replace":         {patch: copyPatch + "fromFieldPath: a, policy: {}", source: "a: {b: 1}", target: "a: {c: 2}", want: "a: {b: 1}"},
	"merge":           {patch: merging(""), source: "a: {m: {b: 1, c: 1}, l: [1]}", target: "a: {m: {c: 2, d: 2}, l: [2]}", want: "a: {m: {b: 1, c: 1, d: 2}, l: [1]}"},
	"keep map values": {patch: merging("keepMapValues: true"), source: "a: {b: 1, c: 1, e: new}", target: "a: {c: 2, e: ''}", want: "a: {b: 1, c: 2, e: new}"},
	"append":          {patch: merging("appendSlice: true"), source: "a: [{k: 2}, {k: 3}]", target: "a: [{k: 1}, {k: 2}]", want: "a: [{k: 1}, {k: 2}, {k: 3}]"},
	"append nested":   {patch: merging("appendSlice: true"), source: "a: {l: [2, 3], m: [1]}", target: "a: {l: [1, 2], m: [1]}", want: "a: {l: [1, 2, 3], m: [1]}"},
	"keep and append": {patch: merging("appendSlice: true, keepMapValues: true"), source: "a: {l: [2], b: 1}", target: "a: {l: [1], b: 2}", want: "a: {l: [1, 2], b: 2}"},
	"append a transform's floats": {
		patch: merging("appendSlice: true") + ", transforms: [{type: map, map: {k: [1, 2]}}]", source: "a: k", target: "a: [1]", want: "a: [1, 2]",
	},
}

func TestPatchesInBothDirections(t *testing.T) {
	for name, tc := range patchCases {
		t.Run(name, func(t *testing.T) {
			// Each direction must ignore the other's patch.
			template := loadOne(t, tc.target, "patches: [{"+tc.patch+"}, {"+reverse.Replace(tc.patch)+"}]")
			source, target := object(t, tc.source), object(t, tc.target)
			rendered, renderErr := template.Render(source, types.NamespacedName{})
			xr, xrErr := template.PatchComposite(target, source)
			equal(t, source, object(t, tc.source))
			equal(t, target, object(t, tc.target))

			if failed(t, renderErr, tc.err) {
				failed(t, renderErr, `template "db": patches[0]: `)
				failed(t, xrErr, strings.Replace(renderErr.Error(), "patches[0]", "patches[1]", 1))
				return
			}
			failed(t, xrErr, "")
			equal(t, rendered, object(t, tc.want))
			equal(t, xr, object(t, tc.want))
		})
	}
}

func TestTheSecondMergeIsIntoTheLiveObject(t *testing.T) {
	for name, tc := range map[string]struct{ patch, ours, live, want string }{
		"elements accumulate":   {merging("appendSlice: true"), "a: [2, 3]", "a: [1, 2]", "a: [1, 2, 3]"},
		"nested ones too":       {merging("appendSlice: true"), "a: {l: [2, 3]}", "a: {l: [1, 2]}", "a: {l: [1, 2, 3]}"},
		"live values are kept":  {merging("keepMapValues: true"), "a: {b: 1, c: 1}", "a: {b: 2}", "a: {b: 2, c: 1}"},
		"a live scalar is kept": {merging("keepMapValues: true"), "a: 1", "a: 2", "a: 2"},
		"ours win":              {merging(""), "a: {b: 1}", "a: {b: 2, c: 2}, other: 2", "a: {b: 1, c: 2}"},
		"both empty":            {merging("appendSlice: true"), "a: []", "a: []", "a: []"},
		"nothing live":          {merging("appendSlice: true"), "a: [1]", "", "a: [1]"},
		"nothing of ours":       {merging("appendSlice: true"), "", "a: [1]", "a: [1]"},
		"null deletes nothing":  {copyPatch + "fromFieldPath: a, toFieldPath: a, policy: {}", "a: null", "a: 1", "a: 1"},
		"null without a policy": {copyPatch + "fromFieldPath: a, toFieldPath: a", "a: null", "a: 1", "a: null"},
		"kept within an array":  {copyPatch + "fromFieldPath: a, toFieldPath: 'a[0].b', policy: {}", "a: [{c: 1}]", "a: [{b: 2, c: 2}]", "a: [{b: 2, c: 1}]"},
		"no options":            {copyPatch + "fromFieldPath: a, toFieldPath: a, " + required, "a: {b: 1}", "a: {c: 2}", "a: {b: 1}"},
		"implicit toFieldPath":  {copyPatch + "fromFieldPath: a, policy: {mergeOptions: {appendSlice: true}}", "a: [2]", "a: [1]", "a: [2]"},
		"wildcard":              {copyPatch + "fromFieldPath: a, toFieldPath: 'a[*]', policy: {mergeOptions: {appendSlice: true}}", "a: [[2]]", "a: [[1]]", "a: [[2]]"},
		"combine":               {combinePatch + "policy: {mergeOptions: {keepMapValues: true}}", "out: new", "out: old", "out: old"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, merge := range []func(ours, live *unstructured.Unstructured) (*unstructured.Unstructured, error){
				loadOne(t, "", "patches: [{"+tc.patch+"}]").MergeLive,
				loadOne(t, "", "patches: [{"+reverse.Replace(tc.patch)+"}]").MergeLiveComposite,
			} {
				ours, live := object(t, tc.ours), object(t, tc.live)
				got, err := merge(ours, live)
				failed(t, err, "")
				equal(t, got, object(t, tc.want))
				equal(t, ours, object(t, tc.ours))
				equal(t, live, object(t, tc.live))

				// Once that is stored, the next pass must have nothing to add.
				again, err := merge(ours, got)
				failed(t, err, "")
				equal(t, again, got)
			}
		})
	}
}

func TestEveryMergeComesToRest(t *testing.T) {
	values := []string{
		"", "a: null", "a: 0", "a: s", "a: []", "a: [1, 2]", "a: [2, {k: v}]", "a: {}",
		"a: {l: []}", "a: {b: 1, l: [1]}", "a: {b: '', c: {l: [1], d: false}, l: [2]}", "a: {c: {l: []}, l: [1]}",
	}
	for _, options := range []string{"", "keepMapValues: true", "appendSlice: true", "appendSlice: true, keepMapValues: true"} {
		template := loadOne(t, "", "patches: [{"+merging(options)+"}]")
		for _, ours := range values {
			for _, live := range values {
				first, err := template.MergeLive(object(t, ours), object(t, live))
				if err != nil {
					continue // The types do not fit, so nothing is written.
				}
				second, err := template.MergeLive(object(t, ours), first)
				if err != nil || !reflect.DeepEqual(first, second) {
					t.Errorf("{%s} of {%s} into {%s}: %v, and then %v, %v", options, ours, live, first, second, err)
				}
			}
		}
	}
}
