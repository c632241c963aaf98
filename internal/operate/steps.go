// Package operate decides what an Operation does, and which Operations a
// CronOperation or a WatchOperation makes. It has no API client, so render
// shares it with the controllers.
package operate

import (
	"fmt"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
)

// Steps returns an Operation's steps as a Composition's, which have every field
// that these have and are run by the same code.
func Steps(spec opsv1alpha1.OperationSpec) []xpv1.PipelineStep {
	steps := make([]xpv1.PipelineStep, len(spec.Pipeline))
	for i, in := range spec.Pipeline {
		out := xpv1.PipelineStep{Step: in.Step, FunctionRef: (*xpv1.FunctionReference)(in.FunctionRef), Function: in.Function, Input: in.Input}
		for _, c := range in.Credentials {
			out.Credentials = append(out.Credentials, xpv1.FunctionCredentials{Name: c.Name, Source: xpv1.FunctionCredentialsSource(c.Source), SecretRef: c.SecretRef})
		}
		if in.Requirements != nil {
			out.Requirements = &xpv1.FunctionRequirements{}
			for _, r := range in.Requirements.RequiredResources {
				out.Requirements.RequiredResources = append(out.Requirements.RequiredResources, xpv1.RequiredResourceSelector{
					RequirementName: r.RequirementName, APIVersion: r.APIVersion, Kind: r.Kind, Namespace: r.Namespace, Name: r.Name, MatchLabels: r.MatchLabels,
				})
			}
			for _, s := range in.Requirements.RequiredSchemas {
				out.Requirements.RequiredSchemas = append(out.Requirements.RequiredSchemas, xpv1.RequiredSchemaSelector(s))
			}
		}
		steps[i] = out
	}
	return steps
}

// checkSteps finds what the CRD lets through and no attempt could run.
func checkSteps(steps []xpv1.PipelineStep) error {
	for _, step := range steps {
		if step.Input != nil && len(step.Input.Raw) > 0 && step.Input.Raw[0] != '{' {
			return fmt.Errorf("the input of pipeline step %q is not an object", step.Step)
		}
		for _, c := range step.Credentials {
			if c.Source == xpv1.FunctionCredentialsSourceSecret && c.SecretRef == nil {
				return fmt.Errorf("the credentials %q of pipeline step %q have the source Secret but no secretRef", c.Name, step.Step)
			}
		}
	}
	return nil
}
