package v1

import (
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
)

// A Transform changes a patch's value. It is configured by the field that Type
// names.
type Transform struct {
	// +kubebuilder:validation:Enum=map;match;math;string;convert
	Type string `json:"type"`

	// Map is a lookup table. An empty one is hashed, so it is not omitted.
	// +optional
	Map map[string]extv1.JSON `json:"map,omitzero"`

	Match   *MatchTransform   `json:"match,omitempty"`
	Math    *MathTransform    `json:"math,omitempty"`
	String  *StringTransform  `json:"string,omitempty"`
	Convert *ConvertTransform `json:"convert,omitempty"`
}

// A MathTransform scales or bounds a number.
type MathTransform struct {
	// +kubebuilder:validation:Enum=Multiply;ClampMin;ClampMax
	// +kubebuilder:default=Multiply
	Type string `json:"type,omitempty"`

	Multiply *int64 `json:"multiply,omitempty"`
	ClampMin *int64 `json:"clampMin,omitempty"`
	ClampMax *int64 `json:"clampMax,omitempty"`
}

// A MatchTransform gives the result of the first pattern that fits a string.
type MatchTransform struct {
	Patterns []MatchPattern `json:"patterns,omitempty"`

	// +kubebuilder:validation:Enum=Value;Input
	// +kubebuilder:default=Value
	FallbackTo string `json:"fallbackTo,omitempty"`

	// FallbackValue is no pointer because v1.20 hashes an absent one as null.
	// +optional
	FallbackValue extv1.JSON `json:"fallbackValue"`
}

// A MatchPattern is one case of a MatchTransform.
type MatchPattern struct {
	// +kubebuilder:validation:Enum=literal;regexp
	// +kubebuilder:default=literal
	Type string `json:"type"`

	Literal *string    `json:"literal,omitempty"`
	Regexp  *string    `json:"regexp,omitempty"`
	Result  extv1.JSON `json:"result"`
}

// A StringTransform turns a value into a string.
type StringTransform struct {
	// +kubebuilder:validation:Enum=Format;Convert;TrimPrefix;TrimSuffix;Regexp;Join
	// +kubebuilder:default=Format
	Type string `json:"type,omitempty"`

	// +kubebuilder:validation:Enum=ToUpper;ToLower;ToBase64;FromBase64;ToJson;ToSha1;ToSha256;ToSha512;ToAdler32
	Convert *string `json:"convert,omitempty"`

	Format *string       `json:"fmt,omitempty"`
	Trim   *string       `json:"trim,omitempty"`
	Regexp *StringRegexp `json:"regexp,omitempty"`
	Join   *StringJoin   `json:"join,omitempty"`
}

// StringRegexp extracts a group of a match, by default the whole.
type StringRegexp struct {
	Match string `json:"match"`
	Group *int   `json:"group,omitempty"`
}

// StringJoin concatenates the elements of an array.
type StringJoin struct {
	Separator string `json:"separator"`
}

// A ConvertTransform changes a value's type.
type ConvertTransform struct {
	// +kubebuilder:validation:Enum=string;int;int64;bool;float64;object;array
	ToType string `json:"toType"`

	// +kubebuilder:validation:Enum=none;quantity;json
	Format *string `json:"format,omitempty"`
}
