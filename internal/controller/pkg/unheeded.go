package pkg

import (
	"context"
	"fmt"
	"slices"
	"strings"

	xpv2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	pkgv1beta1 "github.com/crossplane/crossplane/apis/v2/pkg/v1beta1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/controller/steady"
)

// typeSettingsApplied is False while a setting that the CRDs accept has no effect,
// and absent otherwise. Refusing such a package would stop one that Crossplane runs.
const typeSettingsApplied xpv2.ConditionType = "SettingsApplied"

// unheeded collects the settings that have no effect.
type unheeded []string

func (u *unheeded) add(when bool, format string, args ...any) {
	if when {
		*u = append(*u, fmt.Sprintf(format, args...))
	}
}

func (u *unheeded) report(o client.Object) {
	if len(*u) == 0 {
		steady.Unset(o, typeSettingsApplied)
		return
	}
	steady.Set(o, xpv2.Condition{
		Type: typeSettingsApplied, Status: corev1.ConditionFalse, Reason: "SettingsIgnored", Message: strings.Join(*u, "; "), LastTransitionTime: metav1.Now(),
	})
}

// reportSettings covers the package's own fields and its revisions'.
func (r *packages) reportSettings(ctx context.Context, p pkgv1.Package, revs []pkgv1.PackageRevision) error {
	config, err := r.controllerConfigRef(ctx, r.name, p)
	if err != nil {
		return err
	}
	var u unheeded
	u.add(config != "" && r.name == pkgv1.FunctionKind, "a Function's controllerConfigRef has no effect, as in Crossplane v1; use runtimeConfigRef")
	policy := ptr.Deref(p.GetActivationPolicy(), "")
	u.add(!automatic(p) && policy != pkgv1.ManualActivation, "revisionActivationPolicy %q is neither Automatic nor Manual, and counts as Manual", policy)
	u.add(ptr.Deref(p.GetRevisionHistoryLimit(), 0) < 0, "a negative revisionHistoryLimit counts as 0, which keeps every revision")
	for _, rev := range revs {
		c := rev.GetCondition(typeSettingsApplied)
		u.add(c.Status == corev1.ConditionFalse && !slices.Contains(u, c.Message), "%s", c.Message)
	}
	u.report(p)
	return nil
}

// reportSettings covers the revision's fields, and the configs that it uses.
func (p *pass) reportSettings() {
	u := unheeded(slices.Clone(p.src.Unheeded))
	state := p.rev.GetDesiredState()
	u.add(state != "" && !isActive(p.rev), "desiredState %q is neither Active nor Inactive, so the revision awaits activation", state)
	u.add(!slices.Contains([]corev1.PullPolicy{"", corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever}, p.src.Policy),
		"packagePullPolicy %q is none of Always, IfNotPresent and Never", p.src.Policy)
	u.add(p.name == pkgv1.FunctionKind && len(p.rev.GetCommonLabels())+len(p.rev.GetCommonAnnotations()) > 0,
		"commonLabels and commonAnnotations go to a package's objects, and a function installs none")
	if p.deploys(p.kind) {
		p.checkRuntime(&u)
	}
	u.report(p.rev)
}

func (p *pass) checkRuntime(u *unheeded) {
	rev := p.rev.(pkgv1.PackageRevisionWithRuntime)
	u.add(p.name == pkgv1.FunctionKind && rev.GetTLSClientSecretName() != nil, "tlsClientSecretName has no effect, as a function gets no client certificate")

	ref := p.runtimeConfigRef()
	if !p.RuntimeConfigs {
		u.add(ref.Name != "" && ref.Name != "default", "DeploymentRuntimeConfig %q is not read, as --enable-deployment-runtime-configs is false", ref.Name)
		return
	}
	gk := schema.FromAPIVersionAndKind(ptr.Deref(ref.APIVersion, pkgv1beta1.SchemeGroupVersion.String()), ptr.Deref(ref.Kind, pkgv1beta1.DeploymentRuntimeConfigKind)).GroupKind()
	u.add(gk != pkgv1beta1.DeploymentRuntimeConfigGroupVersionKind.GroupKind(), "the runtime config %q is read as a DeploymentRuntimeConfig, not as a %s", ref.Name, gk)
	if p.workload != nil {
		fields := p.workload.Overruled()
		u.add(len(fields) > 0, "core sets these itself, whatever DeploymentRuntimeConfig %q says: %s", ref.Name, strings.Join(fields, ", "))
	}
}
