package v1

import (
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// LegacySpec holds the fields of a Composition that Crossplane v2 removed.
type LegacySpec struct {
	// Resources are the templates of Resources mode.
	Resources []ComposedTemplate `json:"resources,omitempty"`

	// PatchSets are lists of patches that templates include by name.
	PatchSets []PatchSet `json:"patchSets,omitempty"`

	// PublishConnectionDetailsWithStoreConfigRef is stored for Crossplane v1.20.
	PublishConnectionDetailsWithStoreConfigRef *StoreConfigReference `json:"publishConnectionDetailsWithStoreConfigRef,omitempty"`
}

// A StoreConfigReference names an external secret store.
type StoreConfigReference struct {
	Name string `json:"name"`
}

// A ComposedTemplate yields one composed resource.
type ComposedTemplate struct {
	// Name ties the template to its resource. Without names, position does.
	Name *string `json:"name,omitempty"`

	// Base is the resource before any patch.
	// +kubebuilder:pruning:PreserveUnknownFields
	// +kubebuilder:validation:EmbeddedResource
	Base runtime.RawExtension `json:"base"`

	Patches           []Patch            `json:"patches,omitempty"`
	ConnectionDetails []ConnectionDetail `json:"connectionDetails,omitempty"`

	// ReadinessChecks must all pass for the resource to be ready.
	// +kubebuilder:default={{type:"MatchCondition",matchCondition:{type:"Ready",status:"True"}}}
	ReadinessChecks []ReadinessCheck `json:"readinessChecks,omitempty"`
}

// A ReadinessCheck is one test of a composed resource. Type says which of the
// other fields apply.
type ReadinessCheck struct {
	// +kubebuilder:validation:Enum=MatchString;MatchInteger;NonEmpty;MatchCondition;MatchTrue;MatchFalse;None
	Type string `json:"type"`

	FieldPath      string          `json:"fieldPath,omitempty"`
	MatchString    string          `json:"matchString,omitempty"`
	MatchInteger   int64           `json:"matchInteger,omitempty"`
	MatchCondition *MatchCondition `json:"matchCondition,omitempty"`
}

// MatchCondition is the status that a condition must have.
type MatchCondition struct {
	// +kubebuilder:default="Ready"
	Type corev2.ConditionType `json:"type"`

	// +kubebuilder:default="True"
	Status corev1.ConditionStatus `json:"status"`
}

// A ConnectionDetail is one key of the XR's connection Secret.
type ConnectionDetail struct {
	// Type, if absent, follows from which source field is set.
	// +kubebuilder:validation:Enum=FromConnectionSecretKey;FromFieldPath;FromValue
	Type *string `json:"type,omitempty"`

	Name                    *string `json:"name,omitempty"`
	Value                   *string `json:"value,omitempty"`
	FromConnectionSecretKey *string `json:"fromConnectionSecretKey,omitempty"`
	FromFieldPath           *string `json:"fromFieldPath,omitempty"`
}

// A PatchSet is a named list of patches.
type PatchSet struct {
	Name    string  `json:"name"`
	Patches []Patch `json:"patches"`
}

// A Patch copies a value between the XR and a composed resource, or stands for
// a PatchSet.
type Patch struct {
	// +kubebuilder:validation:Enum=FromCompositeFieldPath;PatchSet;ToCompositeFieldPath;CombineFromComposite;CombineToComposite
	// +kubebuilder:default=FromCompositeFieldPath
	Type string `json:"type,omitempty"`

	PatchSetName  *string      `json:"patchSetName,omitempty"`
	FromFieldPath *string      `json:"fromFieldPath,omitempty"`
	Combine       *Combine     `json:"combine,omitempty"`
	Transforms    []Transform  `json:"transforms,omitempty"`
	ToFieldPath   *string      `json:"toFieldPath,omitempty"`
	Policy        *PatchPolicy `json:"policy,omitempty"`
}

// PatchPolicy covers a missing source and an occupied target.
type PatchPolicy struct {
	// +kubebuilder:validation:Enum=Optional;Required
	FromFieldPath *string `json:"fromFieldPath,omitempty"`

	// MergeOptions, even if empty, merges into the target instead of replacing it.
	MergeOptions *MergeOptions `json:"mergeOptions,omitempty"`
}

// MergeOptions converts to crossplane-runtime's fieldpath.MergeOptions.
type MergeOptions struct {
	KeepMapValues *bool `json:"keepMapValues,omitempty"`
	AppendSlice   *bool `json:"appendSlice,omitempty"`
}

// Combine makes one value out of several fields.
type Combine struct {
	// +kubebuilder:validation:Enum=string
	Strategy string `json:"strategy"`

	// +kubebuilder:validation:MinItems=1
	Variables []CombineVariable `json:"variables"`

	String *StringCombine `json:"string,omitempty"`
}

// A CombineVariable is one input of a Combine.
type CombineVariable struct {
	FromFieldPath string `json:"fromFieldPath"`
}

// StringCombine holds the Go format that receives the variables.
type StringCombine struct {
	Format string `json:"fmt"`
}
