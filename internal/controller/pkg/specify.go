package pkg

import (
	"context"
	"errors"
	"fmt"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

	"github.com/stillplane/stillplane/internal/controller/steady"
)

// handDown copies a package's settings onto a revision. Its TLS Secrets are
// named after secrets.
func (m *manager) handDown(p pkgv1.Package, rev pkgv1.PackageRevision, secrets string) {
	rev.SetPackagePullPolicy(p.GetPackagePullPolicy())
	rev.SetPackagePullSecrets(p.GetPackagePullSecrets())
	rev.SetIgnoreCrossplaneConstraints(p.GetIgnoreCrossplaneConstraints())
	rev.SetSkipDependencyResolution(p.GetSkipDependencyResolution())
	rev.SetCommonLabels(p.GetCommonLabels())
	rev.SetCommonAnnotations(p.GetCommonAnnotations())
	if automatic(p) {
		rev.SetDesiredState(pkgv1.PackageRevisionActive)
	}
	k := kindOfObject(p)
	if !m.deploys(k) {
		return
	}
	runnable := rev.(pkgv1.PackageRevisionWithRuntime)
	runnable.SetRuntimeConfigRef(p.(pkgv1.PackageWithRuntime).GetRuntimeConfigRef())
	runnable.SetTLSServerSecretName(pkgv1.GetSecretNameWithSuffix(secrets, pkgv1.TLSServerSecretNameSuffix))
	if k.name == pkgv1.ProviderKind {
		runnable.SetTLSClientSecretName(pkgv1.GetSecretNameWithSuffix(secrets, pkgv1.TLSClientSecretNameSuffix))
	}
}

// automatic takes a policy that is misspelt for Manual, as Crossplane does.
func automatic(p pkgv1.Package) bool {
	policy := ptr.Deref(p.GetActivationPolicy(), "")
	return policy == "" || policy == pkgv1.AutomaticActivation
}

// createRevision stores a revision together with its Provider's controllerConfigRef,
// or its first pods would start without that.
func (m *manager) createRevision(ctx context.Context, p pkgv1.Package, rev pkgv1.PackageRevision) error {
	k := kindOfObject(p)
	rev.SetFinalizers([]string{revisionFinalizer})
	config, refErr := m.controllerConfigRef(ctx, k.name, p)
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(rev)
	if err := errors.Join(refErr, err); err != nil {
		return err
	}
	if config != "" && k.name == pkgv1.ProviderKind {
		child(fields, "spec")[fieldControllerConfig] = map[string]any{"name": config}
	}
	o := &unstructured.Unstructured{Object: fields}
	o.SetGroupVersionKind(pkgv1.SchemeGroupVersion.WithKind(k.revisionKind()))
	if err := m.Live.Create(ctx, o); err != nil {
		return fmt.Errorf("cannot create revision %s: %w", rev.GetName(), err)
	}
	return runtime.DefaultUnstructuredConverter.FromUnstructured(o.Object, rev)
}

// editRevision stores a change. controllerConfigRef goes first, as the change
// may activate the revision.
func (m *manager) editRevision(ctx context.Context, p pkgv1.Package, rev pkgv1.PackageRevision, change func(pkgv1.PackageRevision)) error {
	if err := m.copyControllerConfigRef(ctx, p, rev); err != nil {
		return err
	}
	return steady.Edit(ctx, m.Env, rev, change)
}
