package v1

import (
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The ways in which a Composition can produce resources.
const (
	// ModePipeline runs a pipeline of functions.
	ModePipeline = xpv1.CompositionModePipeline
	// ModeResources patches a list of templates, as Crossplane v1 did.
	ModeResources xpv1.CompositionMode = "Resources"
)

// A Composition says how to turn one kind of XR into composed resources.
//
// +kubebuilder:object:root=true
// +kubebuilder:storageversion
// +kubebuilder:resource:scope=Cluster,categories=crossplane,shortName=comp
// +kubebuilder:printcolumn:name="XR-KIND",type="string",JSONPath=".spec.compositeTypeRef.kind"
// +kubebuilder:printcolumn:name="XR-APIVERSION",type="string",JSONPath=".spec.compositeTypeRef.apiVersion"
// +kubebuilder:printcolumn:name="AGE",type="date",JSONPath=".metadata.creationTimestamp"
type Composition struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec CompositionSpec `json:"spec,omitempty"`
}

// CompositionList is a list of Compositions.
//
// +kubebuilder:object:root=true
type CompositionList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Composition `json:"items"`
}

// CompositionSpec is what the author of a Composition writes.
//
// +kubebuilder:validation:XValidation:rule="has(self.mode) || has(self.pipeline) != has(self.resources)",message="set exactly one of pipeline and resources, or choose between them with mode"
// +kubebuilder:validation:XValidation:rule="!has(self.mode) || self.mode != 'Pipeline' || has(self.pipeline)",message="an array of pipeline steps is required in Pipeline mode"
// +kubebuilder:validation:XValidation:rule="!has(self.mode) || self.mode != 'Resources' || has(self.resources)",message="an array of resources is required in Resources mode"
type CompositionSpec struct {
	// CompositeTypeRef is the kind of XR that may use this Composition.
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="Value is immutable"
	CompositeTypeRef xpv1.TypeReference `json:"compositeTypeRef"`

	// Mode has no default, as v1.20 and v2 disagree on it. See EffectiveMode.
	// +kubebuilder:validation:Enum=Resources;Pipeline
	Mode xpv1.CompositionMode `json:"mode,omitempty"`

	// Pipeline lists the functions that Pipeline mode runs, in order.
	// +listType=map
	// +listMapKey=step
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=99
	Pipeline []xpv1.PipelineStep `json:"pipeline,omitempty"`

	// WriteConnectionSecretsToNamespace is where a legacy XR's connection
	// Secret goes when the XR does not say.
	WriteConnectionSecretsToNamespace *string `json:"writeConnectionSecretsToNamespace,omitempty"`

	// DeletionPolicy says what happens when an XR is deleted. Background, the
	// default, lets it go at once. Foreground deletes its resources and keeps it
	// until they are gone. Pipeline keeps composing it until it has no resource
	// and desires none. The last two need --enable-function-controlled-deletion,
	// and do not apply to XRs of scope LegacyCluster.
	// +kubebuilder:validation:Enum=Background;Foreground;Pipeline
	DeletionPolicy xpv1.CompositionDeletionPolicy `json:"deletionPolicy,omitempty"`

	// UnusedRevisionHistoryLimit is how many revisions to keep besides the latest
	// and those that an XR or a claim uses. Unset or 0 keeps all. It is no part
	// of a revision.
	// +kubebuilder:validation:Minimum=0
	UnusedRevisionHistoryLimit *int64 `json:"unusedRevisionHistoryLimit,omitempty"`

	LegacySpec `json:",inline"`
}

// EffectiveMode returns the mode, which if absent follows from whether the spec
// has a pipeline or resources.
func (s *CompositionSpec) EffectiveMode() xpv1.CompositionMode {
	return effectiveMode(s.Mode, s.Pipeline, s.Resources)
}

func effectiveMode(mode xpv1.CompositionMode, pipeline []xpv1.PipelineStep, resources []ComposedTemplate) xpv1.CompositionMode {
	switch {
	case mode != "":
		return mode
	case len(pipeline) == 0 && len(resources) > 0:
		return ModeResources
	default:
		return ModePipeline
	}
}
