package main

import (
	"fmt"

	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
)

// templateRules returns the admission rules of Resources mode, by field. They
// refuse nothing that v1.20's webhook accepted.
//
// They are not markers, which would put them on revisions too: a Composition
// stored while that webhook was off still needs a revision, so that its valid
// templates work.
//
// The lists have no maximum length, as v1.20 had none. The API server therefore
// charges a patch's rule a million times, and each must be very cheap. Regexps
// and the uniqueness of names are beyond its budget.
func templateRules() map[string]extv1.ValidationRules {
	patch := extv1.ValidationRules{
		{Rule: "has(self.fromFieldPath) || !self.type.endsWith('Path')", Message: "fromFieldPath is required for this type of patch"},
		{Rule: "!self.type.startsWith('Combine') || has(self.combine) && has(self.toFieldPath)", Message: "combine and toFieldPath are required for this type of patch"},
	}
	// These are on the transform, since a block that its type does not name is
	// ignored, however incomplete.
	transform := extv1.ValidationRules{
		{Rule: "self.type != 'match' || has(self.match) && has(self.match.patterns) && size(self.match.patterns) > 0", Message: "match.patterns must not be empty"},
		{Rule: "self.type != 'convert' || has(self.convert)", Message: "convert is required for type convert"},
		{
			Rule: "self.type != 'math' || has(self.math) && (self.math.type == 'Multiply' ? has(self.math.multiply) : " +
				"self.math.type == 'ClampMin' ? has(self.math.clampMin) : has(self.math.clampMax))",
			Message: "math needs the operand of its type: multiply, clampMin or clampMax",
		},
		{
			Rule: "self.type != 'string' || has(self.string) && (self.string.type == 'Format' ? has(self.string.fmt) : " +
				"self.string.type == 'Convert' ? has(self.string.convert) : self.string.type == 'Join' ? has(self.string.join) : " +
				"self.string.type == 'Regexp' ? has(self.string.regexp) && self.string.regexp.match != '' : has(self.string.trim))",
			Message: "string needs the field of its type: fmt, convert, join, regexp.match or trim",
		},
	}
	const named = "has(r.name) && r.name != ''"
	return map[string]extv1.ValidationRules{
		"spec": {
			{
				Rule:    "!has(self.resources) || size(self.resources) > 0 || has(self.mode) && self.mode == 'Pipeline'",
				Message: "at least one template is required in Resources mode",
			},
			{
				Rule:    fmt.Sprintf("!has(self.resources) || self.resources.all(r, %s) || !self.resources.exists(r, %[1]s)", named),
				Message: "either all resources have a name, or none has",
			},
		},
		"spec.resources.patches": append(extv1.ValidationRules{
			{Rule: "self.type != 'PatchSet' || has(self.patchSetName)", Message: "patchSetName is required for type PatchSet"},
		}, patch...),
		"spec.patchSets.patches": append(extv1.ValidationRules{
			{Rule: "self.type != 'PatchSet'", Message: "a patch set cannot include another"},
		}, patch...),
		"spec.resources.patches.transforms": transform,
		"spec.patchSets.patches.transforms": transform,
		"spec.resources.readinessChecks": {
			{Rule: "self.type == 'None' || self.type == 'MatchCondition' || has(self.fieldPath) && self.fieldPath != ''", Message: "fieldPath is required for this type of check"},
			{Rule: "self.type != 'MatchString' || has(self.matchString) && self.matchString != ''", Message: "matchString must not be empty"},
			{Rule: "self.type != 'MatchInteger' || has(self.matchInteger) && self.matchInteger != 0", Message: "matchInteger must not be 0"},
		},
	}
}
