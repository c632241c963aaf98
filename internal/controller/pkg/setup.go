// Package pkg is the package manager. A package's controller chooses its
// revision; a revision's joins the Lock, establishes the package's objects and
// runs it; and the Lock's installs dependencies.
package pkg

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	xpv1alpha1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1alpha1"
	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	pkgv1beta1 "github.com/crossplane/crossplane/apis/v2/pkg/v1beta1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stillplane/stillplane/internal/controller/rights"
	"github.com/stillplane/stillplane/internal/controller/steady"
	"github.com/stillplane/stillplane/internal/crdupgrade"
	"github.com/stillplane/stillplane/internal/pkgstore"
	"github.com/stillplane/stillplane/internal/watch"
)

const (
	workers = 16
	// repairDelay follows a change to something that a revision established.
	repairDelay = 500 * time.Millisecond
)

// Options configure Setup.
type Options struct {
	// Store lacks only its clients.
	Store *pkgstore.Store
	// External holds the kinds of package that another controller runs.
	External Runtimes
	// Establishers is how many of one revision's objects are written at once.
	Establishers int

	// RuntimeConfigs has DeploymentRuntimeConfigs read, and MRDs turns a
	// provider's CRDs into ManagedResourceDefinitions.
	RuntimeConfigs, MRDs bool
	// Upgrades and Downgrades let the resolver change an installed dependency.
	Upgrades, Downgrades bool
	// Operations has the images that their steps name installed.
	Operations bool
}

// Runtimes is --package-runtime: for each kind, whether it is External.
type Runtimes map[string]bool

// UnmarshalText reads a runtime for all kinds, or Kind=Runtime pairs joined by ";".
func (r *Runtimes) UnmarshalText(text []byte) error {
	*r = Runtimes{}
	for part := range strings.SplitSeq(string(text), ";") {
		names, runtime := slices.Sorted(maps.Keys(kinds)), strings.TrimSpace(part)
		if name, rest, ok := strings.Cut(runtime, "="); ok {
			if kinds[name] == nil {
				return fmt.Errorf("%q is none of %s", name, strings.Join(names, ", "))
			}
			names, runtime = []string{name}, rest
		}
		if runtime != "Deployment" && runtime != "External" && part != "" {
			return fmt.Errorf("%q is neither Deployment nor External", runtime)
		}
		for _, name := range names {
			(*r)[name] = (*r)[name] && part == "" || runtime == "External"
		}
	}
	return nil
}

// A kind is one of the three kinds of package.
type kind struct {
	name      string
	pkg       func() pkgv1.Package
	pkgs      func() pkgv1.PackageList
	revision  func() pkgv1.PackageRevision
	revisions func() pkgv1.PackageRevisionList
	// installs are the kinds of object that it establishes.
	installs []schema.GroupVersionKind
}

var (
	mrdKind         = xpv1alpha1.ManagedResourceDefinitionGroupVersionKind
	xrdKind         = xpv1.CompositeResourceDefinitionGroupVersionKind
	compositionKind = xpv1.CompositionGroupVersionKind
	crdKind         = crdupgrade.GVK

	deploymentKind = appsv1.SchemeGroupVersion.WithKind("Deployment")
	serviceKind    = corev1.SchemeGroupVersion.WithKind("Service")
	accountKind    = corev1.SchemeGroupVersion.WithKind("ServiceAccount")
	secretKind     = corev1.SchemeGroupVersion.WithKind("Secret")
)

var kinds = map[string]*kind{
	pkgv1.ProviderKind: {
		name: pkgv1.ProviderKind,
		pkg:  func() pkgv1.Package { return &pkgv1.Provider{} }, pkgs: func() pkgv1.PackageList { return &pkgv1.ProviderList{} },
		revision: func() pkgv1.PackageRevision { return &pkgv1.ProviderRevision{} }, revisions: func() pkgv1.PackageRevisionList { return &pkgv1.ProviderRevisionList{} },
		installs: []schema.GroupVersionKind{
			crdKind, mrdKind,
			admissionv1.SchemeGroupVersion.WithKind("ValidatingWebhookConfiguration"),
			admissionv1.SchemeGroupVersion.WithKind("MutatingWebhookConfiguration"),
		},
	},
	pkgv1.ConfigurationKind: {
		name: pkgv1.ConfigurationKind,
		pkg:  func() pkgv1.Package { return &pkgv1.Configuration{} }, pkgs: func() pkgv1.PackageList { return &pkgv1.ConfigurationList{} },
		revision: func() pkgv1.PackageRevision { return &pkgv1.ConfigurationRevision{} }, revisions: func() pkgv1.PackageRevisionList { return &pkgv1.ConfigurationRevisionList{} },
		installs: []schema.GroupVersionKind{
			xrdKind, compositionKind, xpv1alpha1.ManagedResourceActivationPolicyGroupVersionKind,
			opsv1alpha1.OperationGroupVersionKind, opsv1alpha1.CronOperationGroupVersionKind, opsv1alpha1.WatchOperationGroupVersionKind,
		},
	},
	pkgv1.FunctionKind: {
		name: pkgv1.FunctionKind,
		pkg:  func() pkgv1.Package { return &pkgv1.Function{} }, pkgs: func() pkgv1.PackageList { return &pkgv1.FunctionList{} },
		revision: func() pkgv1.PackageRevision { return &pkgv1.FunctionRevision{} }, revisions: func() pkgv1.PackageRevisionList { return &pkgv1.FunctionRevisionList{} },
	},
}

func (k *kind) revisionKind() string { return k.name + "Revision" }

// runs reports whether packages of the kind have a runtime.
func (k *kind) runs() bool { return k.name != pkgv1.ConfigurationKind }

func controllerRef(o client.Object, kind string) metav1.OwnerReference {
	return *metav1.NewControllerRef(o, pkgv1.SchemeGroupVersion.WithKind(kind))
}

// A manager is what the controllers share.
type manager struct {
	*steady.Env
	Options
	migrator crdupgrade.Migrator
	// operationsGranted is false if core has no rights in their API group.
	operationsGranted bool

	// hub watches ControllerConfigs. configRefs has a configRef by "kind/name".
	hub        *watch.Hub
	configRefs sync.Map

	// lockWrites keeps our own revisions from conflicting over the Lock.
	lockWrites sync.Mutex
}

// Setup adds the package manager's controllers. env watches core's namespace.
func Setup(env *steady.Env, o Options) error {
	kube, err := kubernetes.NewForConfigAndClient(env.Manager.GetConfig(), env.Manager.GetHTTPClient())
	if err != nil {
		return fmt.Errorf("cannot create a client: %w", err)
	}
	o.Store.Configs, o.Store.Kube = env.Client, kube
	m := &manager{Env: env, Options: o, migrator: crdupgrade.Migrator{Client: env.Live, Discovery: kube.DiscoveryClient}}
	if m.hub, err = watch.NewHub(env.Manager.GetConfig(), "", env.Manager.GetLogger()); err != nil {
		return err
	}
	if m.operationsGranted, err = rights.Granted(env.Manager, rights.Operations); err != nil {
		return err
	}

	lock := func(context.Context, client.Object) []string { return []string{lockName} }
	sources := []source.Source{m.Watch(&pkgv1beta1.Lock{}, lock, steady.Edited()), m.Watch(&pkgv1beta1.ImageConfig{}, lock)}
	errs := []error{m.setupSteps()}
	for _, k := range kinds {
		errs = append(errs, m.setupPackages(k), m.setupRevisions(k))
		sources = append(sources, m.Watch(k.pkg(), lock, steady.Edited()), m.Watch(k.revision(), lock, predicate.GenerationChangedPredicate{}))
	}
	resolver := &steady.Loop[*pkgv1beta1.Lock]{
		Name: "packages/lock.pkg.crossplane.io", Reason: reasonDependencies, Workers: 1,
		New: func() *pkgv1beta1.Lock { return &pkgv1beta1.Lock{} }, Pass: m.resolve,
	}
	return errors.Join(append(errs, resolver.Start(env, sources...))...)
}

func (m *manager) setupPackages(k *kind) error {
	p := &packages{manager: m, kind: k}
	loop := &steady.Loop[pkgv1.Package]{
		Name: "packages/" + strings.ToLower(k.name) + ".pkg.crossplane.io", Reason: reasonInstall, Workers: workers,
		New: k.pkg, Pass: p.pass, Gone: p.forget, Poll: pollInterval,
	}
	p.events = m.Recorder(loop.Name)
	// Removing status.currentIdentifier is how a user has a tag looked up again.
	forgotten := changed(func(p pkgv1.Package) any { return p.GetCurrentIdentifier() })
	return loop.Start(m.Env,
		m.Watch(k.pkg(), steady.Itself, predicate.Or(steady.Edited(), forgotten)),
		m.Watch(k.revision(), func(_ context.Context, o client.Object) []string { return parentName(o) }),
		m.Watch(&pkgv1beta1.ImageConfig{}, m.Every(k.pkgs())),
	)
}

func (m *manager) setupRevisions(k *kind) error {
	r := &revisions{manager: m, kind: k}
	loop := &steady.Loop[pkgv1.PackageRevision]{
		Name: "packages/" + strings.ToLower(k.revisionKind()) + ".pkg.crossplane.io", Reason: reasonSync, Workers: workers,
		New: k.revision, Pass: r.pass, Gone: r.forget,
	}
	r.events = m.Recorder(loop.Name)
	owners := steady.Owners(k.revisionKind())
	sources := []source.Source{
		source.Func(func(_ context.Context, q workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
			r.queue = q
			return nil
		}),
		m.Watch(k.revision(), steady.Itself, predicate.Or(steady.Edited(), changed(func(r pkgv1.PackageRevision) any { return observedSecret(r) }))),
		m.Watch(k.revision(), r.predecessors),
		m.Watch(k.pkg(), r.predecessors),
		m.Watch(&pkgv1beta1.Lock{}, r.dependants, predicate.GenerationChangedPredicate{}),
		m.Watch(&pkgv1beta1.ImageConfig{}, m.Every(k.revisions())),
	}
	for _, gvk := range k.installs {
		if m.mayUse(gvk) {
			sources = append(sources, m.WatchAfter(repairDelay, cached(gvk), owners, changed(func(o client.Object) any { return outline(o) })))
		}
	}
	if k.runs() {
		sources = append(sources, m.Watch(steady.Metadata(secretKind), r.usersOfSecret))
	}
	if m.deploys(k) {
		never := predicate.Funcs{CreateFunc: func(event.CreateEvent) bool { return false }, UpdateFunc: func(event.UpdateEvent) bool { return false }}
		sources = append(sources,
			m.Watch(&pkgv1beta1.DeploymentRuntimeConfig{}, m.Every(k.revisions())),
			m.WatchAfter(repairDelay, &appsv1.Deployment{}, owners),
			m.WatchAfter(repairDelay, &corev1.Service{}, owners),
			m.WatchAfter(repairDelay, &corev1.ServiceAccount{}, r.usersOfAccount),
			// Providers can share an account, which goes with the one that made it.
			m.Watch(&corev1.ServiceAccount{}, m.Every(k.revisions()), never),
		)
	}
	return loop.Start(m.Env, sources...)
}

// mayUse reports whether core has rights to a kind that packages install.
func (m *manager) mayUse(gvk schema.GroupVersionKind) bool {
	return m.operationsGranted || gvk.Group != rights.Operations.Group
}

// deploys reports whether core runs packages of a kind.
func (m *manager) deploys(k *kind) bool { return k.runs() && !m.External[k.name] }

// changed passes the updates that alter one aspect of an object.
func changed[T client.Object](aspect func(T) any) predicate.Predicate {
	return predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool { return aspect(e.ObjectOld.(T)) != aspect(e.ObjectNew.(T)) }}
}

// cached returns the type in which the cache holds an established kind.
func cached(gvk schema.GroupVersionKind) client.Object {
	switch gvk.GroupKind() {
	case mrdKind.GroupKind():
		return &xpv1alpha1.ManagedResourceDefinition{}
	case xrdKind.GroupKind():
		return steady.Metadata(xrdKind)
	}
	return steady.Metadata(gvk)
}

func parentName(rev client.Object) []string {
	if name := rev.GetLabels()[pkgv1.LabelParentPackage]; name != "" {
		return []string{name}
	}
	return nil
}

// revisionsOf lists a package's revisions, or all of a kind for no name.
func (k *kind) revisionsOf(ctx context.Context, from client.Reader, name string) ([]pkgv1.PackageRevision, error) {
	list, only := k.revisions(), client.MatchingLabels{}
	if name != "" {
		only[pkgv1.LabelParentPackage] = name
	}
	if err := from.List(ctx, list, only); err != nil {
		return nil, fmt.Errorf("cannot list %ss: %w", k.revisionKind(), err)
	}
	return list.GetRevisions(), nil
}
