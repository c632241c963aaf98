package pkg

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	pkgv1beta1 "github.com/crossplane/crossplane/apis/v2/pkg/v1beta1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stillplane/stillplane/internal/certs"
	"github.com/stillplane/stillplane/internal/controller/fnref"
	"github.com/stillplane/stillplane/internal/controller/pkg/workload"
	"github.com/stillplane/stillplane/internal/controller/steady"
)

// caSecret is the one that Crossplane signs packages' certificates with,
// whatever init was told.
const caSecret = "crossplane-root-ca"

// serve gives an active revision the address and certificates that its
// webhooks, or a function's callers, will use.
func (p *pass) serve(ctx context.Context) error {
	if !p.runs() || !isActive(p.rev) {
		return nil
	}
	if !p.deploys(p.kind) {
		return p.awaitExternal(ctx)
	}
	w, err := p.describeWorkload(ctx)
	if err != nil {
		return err
	}
	p.workload = w
	p.recallMetadata()

	service, running := w.Service(), &appsv1.Deployment{}
	if p.Client.Get(ctx, client.ObjectKeyFromObject(w.Deployment()), running) == nil && metav1.IsControlledBy(running, p.rev) && len(running.Spec.Selector.MatchLabels) > 0 {
		// Crossplane v1.20 labelled its pods in another way, and they may be kept.
		service.Spec.Selector = running.Spec.Selector.MatchLabels
	}
	if err := p.ensure(ctx, serviceKind, service, &corev1.Service{}); err != nil {
		return err
	}
	if err := p.certify(ctx, service.Name); err != nil {
		return err
	}
	rev := p.rev.(pkgv1.PackageRevisionWithRuntime)
	rev.SetObservedTLSServerSecretName(&w.ServerSecret)
	if w.Function {
		p.endpoint = fmt.Sprintf("dns:///%s.%s:%d", service.Name, w.Namespace, workload.Port)
	} else {
		rev.SetObservedTLSClientSecretName(&w.ClientSecret)
	}
	return nil
}

func (p *pass) describeWorkload(ctx context.Context) (*workload.Workload, error) {
	rev := p.rev.(pkgv1.PackageRevisionWithRuntime)
	w := &workload.Workload{
		Function: p.name == pkgv1.FunctionKind, Package: p.parent, Namespace: p.Store.Namespace, Revision: p.self,
		Concurrent: fnref.ForSteps(p.rev),
		Image:      p.src.Reference.Name(), PullPolicy: p.src.Policy, PullSecrets: p.src.PullSecrets,
	}
	stem := p.parent
	if w.Concurrent {
		stem = p.rev.GetName()
	}
	w.ServerSecret = *cmp.Or(rev.GetTLSServerSecretName(), pkgv1.GetSecretNameWithSuffix(stem, pkgv1.TLSServerSecretNameSuffix))
	w.ClientSecret = *cmp.Or(rev.GetTLSClientSecretName(), pkgv1.GetSecretNameWithSuffix(stem, pkgv1.TLSClientSecretNameSuffix))
	if name := p.runtimeConfigRef().Name; name != "" && p.RuntimeConfigs {
		config := &pkgv1beta1.DeploymentRuntimeConfig{}
		if err := p.Client.Get(ctx, client.ObjectKey{Name: name}, config); err != nil {
			return nil, fmt.Errorf("cannot get DeploymentRuntimeConfig %q: %w", name, err)
		}
		w.Config = config.Spec
	}
	var err error
	if w.ControllerConfig, err = p.controllerConfig(ctx); p.runsAsInV1(w) {
		w.Legacy = &workload.Legacy{}
	}
	return w, err
}

// runtimeConfigRef is an ImageConfig's choice, or else the revision's.
func (p *pass) runtimeConfigRef() pkgv1.RuntimeConfigReference {
	if p.src.RuntimeConfig.Name != "" {
		return p.src.RuntimeConfig
	}
	return ptr.Deref(p.rev.(pkgv1.PackageRevisionWithRuntime).GetRuntimeConfigRef(), pkgv1.RuntimeConfigReference{})
}

// publishEndpoint tells a function's callers where it is. An image that a step
// names is installed on demand, so its callers wait for its first pod. Once
// published, the endpoint stays: one replica of two still answers.
func (p *pass) publishEndpoint() {
	fn, ok := p.rev.(*pkgv1.FunctionRevision)
	if ok && p.endpoint != "" && (!fnref.ForSteps(fn) || fn.Status.Endpoint != "" || pkgv1.PackageHealth(fn).Status == corev1.ConditionTrue) {
		fn.Status.Endpoint = p.endpoint
	}
}

func (p *pass) certify(ctx context.Context, service string) error {
	w := p.workload
	ca, err := p.secret(ctx, caSecret)
	if err != nil {
		return err
	}
	server, err := p.certificate(ctx, ca, w.ServerSecret, workload.Hosts(service, w.Namespace), x509.ExtKeyUsageServerAuth)
	if err != nil {
		return err
	}
	caller := &corev1.Secret{}
	if !w.Function {
		if caller, err = p.certificate(ctx, ca, w.ClientSecret, []string{p.rev.GetName()}, x509.ExtKeyUsageClientAuth); err != nil {
			return err
		}
		p.webhooks = webhookTarget{Service: service, Port: workload.Port, CABundle: certs.Bundle(server)}
	}
	// Not the bundle, so that a renewal restarts the pods once, at the changeover.
	p.certificates = steady.Digest(server.Data[corev1.TLSCertKey], caller.Data[corev1.TLSCertKey])
	return nil
}

// certificate makes sure of a TLS Secret, and of a pass when that is due for renewal.
func (p *pass) certificate(ctx context.Context, ca *corev1.Secret, name string, hosts []string, usage x509.ExtKeyUsage) (*corev1.Secret, error) {
	secret, err := p.secret(ctx, name)
	if err != nil {
		return nil, err
	}
	renewal, err := certs.Renew(ca, secret, hosts, usage, time.Now())
	if err != nil {
		return nil, fmt.Errorf("cannot issue the certificate in Secret %q: %w", name, err)
	}
	if !renewal.Due.IsZero() {
		p.queue.AddAfter(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(p.rev)}, max(time.Until(renewal.Due), time.Second))
	}
	// One that cert-manager, say, controls is used as it is.
	adopt := p.Claimable(ctx, secret, p.self) == nil && !metav1.IsControlledBy(secret, p.rev)
	change := func(s *corev1.Secret) {
		if renewal.Data != nil {
			s.Data = renewal.Data
		}
		if adopt {
			s.OwnerReferences = slices.DeleteFunc(s.OwnerReferences, isController)
		}
		if adopt && !p.workload.Function {
			s.OwnerReferences = own(s.OwnerReferences, p.self)
		}
	}
	if secret.ResourceVersion == "" {
		change(secret)
		err = p.Live.Create(ctx, secret)
	} else {
		err = steady.Edit(ctx, p.Env, secret, change)
	}
	if err == nil && adopt && p.workload.Function {
		err = p.applyController(ctx, secret)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot write Secret %q: %w", name, err)
	}
	p.ledger.secrets[name] = secret.DeepCopy()
	if len(secret.Data[corev1.TLSCertKey]) == 0 {
		return nil, steady.Await(fmt.Errorf("there is no tls.crt in Secret %q", name))
	}
	return secret, nil
}

// applyController makes the revision a function's Secret's controller. Crossplane
// replaces that by an apply, which could not remove one that an update had set.
func (p *pass) applyController(ctx context.Context, secret *corev1.Secret) error {
	u := &unstructured.Unstructured{}
	u.SetGroupVersionKind(secretKind)
	u.SetNamespace(secret.Namespace)
	u.SetName(secret.Name)
	u.SetUID(secret.UID)
	u.SetOwnerReferences([]metav1.OwnerReference{p.self})
	if err := p.Live.Apply(ctx, client.ApplyConfigurationFromUnstructured(u), client.FieldOwner(managerRuntime), client.ForceOwnership); err != nil {
		return err
	}
	*secret = corev1.Secret{}
	return runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, secret)
}

// secret returns a Secret in core's namespace, or an empty one. Only their
// metadata is watched, so the ledger keeps those that the revision uses.
func (p *pass) secret(ctx context.Context, name string) (*corev1.Secret, error) {
	s, seen := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: p.Store.Namespace, Name: name}}, steady.Metadata(secretKind)
	if kept := p.ledger.secrets[name]; kept != nil && p.Client.Get(ctx, client.ObjectKeyFromObject(s), seen) == nil {
		// The cache may not have heard of our own write yet.
		if order, err := resourceversion.CompareResourceVersion(seen.ResourceVersion, kept.ResourceVersion); err == nil && order <= 0 {
			return kept.DeepCopy(), nil
		}
	}
	if err := p.Live.Get(ctx, client.ObjectKeyFromObject(s), s); client.IgnoreNotFound(err) != nil {
		return nil, fmt.Errorf("cannot get Secret %q: %w", name, err)
	}
	p.ledger.secrets[name] = s.DeepCopy()
	return s, nil
}

// awaitExternal reads what an external runtime supplies. It can move the
// webhooks to another port by giving the package's Service one named "webhook".
func (p *pass) awaitExternal(ctx context.Context) error {
	name := observedSecret(p.rev)
	if name == "" {
		return steady.Await(errors.New("waiting for the external runtime to set status.tlsServerSecretName"))
	}
	secret, err := p.secret(ctx, name)
	if err != nil {
		return err
	}
	if len(secret.Data[corev1.TLSCertKey]) == 0 {
		return steady.Await(fmt.Errorf("waiting for the external runtime to put a tls.crt in Secret %q", name))
	}
	p.webhooks = webhookTarget{Service: p.parent, Port: workload.Port, CABundle: secret.Data[corev1.TLSCertKey]}
	service := &corev1.Service{}
	if err := p.Live.Get(ctx, client.ObjectKey{Namespace: p.Store.Namespace, Name: p.parent}, service); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot get Service %q: %w", p.parent, err)
	}
	if i := slices.IndexFunc(service.Spec.Ports, func(port corev1.ServicePort) bool { return port.Name == "webhook" }); i >= 0 {
		p.webhooks.Port = service.Spec.Ports[i].Port
	}
	return nil
}

func (r *revisions) usersOfSecret(ctx context.Context, secret client.Object) []string {
	name := secret.GetName()
	return append(steady.Owners(r.revisionKind())(ctx, secret), r.where(ctx, "", func(rev pkgv1.PackageRevision) bool {
		return isActive(rev) && (name == caSecret || name == observedSecret(rev))
	})...)
}

// usersOfAccount knows that core's pull secrets go to every package's account.
func (r *revisions) usersOfAccount(ctx context.Context, account client.Object) []string {
	if account.GetName() == r.Store.ServiceAccount {
		return r.where(ctx, "", isActive)
	}
	return steady.Owners(r.revisionKind())(ctx, account)
}
