package definition

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/controller/claim"
	"github.com/stillplane/stillplane/internal/controller/composite"
	"github.com/stillplane/stillplane/internal/watch"
	"github.com/stillplane/stillplane/internal/xcrd"
)

// Kinds are the running controllers of every XRD.
type Kinds struct {
	engine *composite.Engine
	ctx    context.Context
	// requeue asks for an XRD to be reconciled.
	requeue func(xrd string)
	// leading is set once the XRD controller follows the CRDs.
	leading atomic.Bool

	xrs, claims *side
}

// A side is one of the two kinds that an XRD can define: the XR or its claim.
type side struct {
	kinds *Kinds

	finalizer, namesField     string
	reasonServe, reasonRemove string
	watching, terminating     func() corev2.Condition
	typeRef                   func(*xpv1.CompositeResourceDefinitionStatus) *xpv1.TypeReference

	// crdName is empty for an XRD that lacks this side.
	crdName func(*xpv1.CompositeResourceDefinition) string
	render  func(*xpv1.CompositeResourceDefinition) (*extv1.CustomResourceDefinition, error)
	start   func(*xpv1.CompositeResourceDefinition, schema.GroupVersionKind, func(watch.Event)) (controllers, *watch.Informer)

	mu      sync.Mutex
	running map[string]*running
}

// controllers look after the objects of one kind.
type controllers interface {
	Redefine(*xpv1.CompositeResourceDefinition) (edited bool)
	Stop()
}

type running struct {
	controllers
	gvk         schema.GroupVersionKind
	objects     *watch.Informer
	uid         types.UID
	terminating atomic.Bool
}

func newKinds(engine *composite.Engine, claims *claim.Engine) *Kinds {
	ks := &Kinds{engine: engine}
	ks.xrs = &side{
		kinds: ks, running: map[string]*running{},
		finalizer: "defined.apiextensions.crossplane.io", namesField: "spec.names",
		reasonServe: reasonEstablish, reasonRemove: reasonTerminate,
		watching: xpv1.WatchingComposite, terminating: xpv1.TerminatingComposite,
		crdName: (*xpv1.CompositeResourceDefinition).GetName, render: xcrd.ForComposite,
		typeRef: func(s *xpv1.CompositeResourceDefinitionStatus) *xpv1.TypeReference {
			return &s.Controllers.CompositeResourceTypeRef
		},
		start: func(xrd *xpv1.CompositeResourceDefinition, gvk schema.GroupVersionKind, notify func(watch.Event)) (controllers, *watch.Informer) {
			k := engine.Start(ks.ctx, xrd, gvk, notify)
			return k, k.XRs
		},
	}
	ks.claims = &side{
		kinds: ks, running: map[string]*running{},
		finalizer: "offered.apiextensions.crossplane.io", namesField: "spec.claimNames",
		reasonServe: reasonOffer, reasonRemove: reasonRedact,
		watching: xpv1.WatchingClaim, terminating: xpv1.TerminatingClaim,
		crdName: xcrd.ClaimName, render: xcrd.ForClaim,
		typeRef: func(s *xpv1.CompositeResourceDefinitionStatus) *xpv1.TypeReference {
			return &s.Controllers.CompositeResourceClaimTypeRef
		},
		start: func(xrd *xpv1.CompositeResourceDefinition, gvk schema.GroupVersionKind, notify func(watch.Event)) (controllers, *watch.Informer) {
			c := claims.Start(ks.ctx, xrd, gvk, notify)
			return c, c.Claims
		},
	}
	return ks
}

// Reconsider is called when the named Composition or a revision of it changes.
func (ks *Kinds) Reconsider(composition string) {
	ks.xrs.mu.Lock()
	defer ks.xrs.mu.Unlock()
	for _, k := range ks.xrs.running {
		if kind, ok := k.controllers.(*composite.Kind); ok {
			kind.Reconsider(composition)
		}
	}
}

func (ks *Kinds) stop(xrd string) {
	ks.claims.stop(xrd)
	ks.xrs.stop(xrd)
}

func (s *side) get(xrd string) *running {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.running[xrd]
}

// run makes sure that the side's controllers run, on the version that the CRD
// stores, and reports whether they had been running an earlier definition.
func (s *side) run(xrd *xpv1.CompositeResourceDefinition, crd *extv1.CustomResourceDefinition) (k *running, edited bool) {
	gvk := schema.GroupVersionKind{Group: crd.Spec.Group, Version: storageOf(crd), Kind: crd.Spec.Names.Kind}
	xrd = xrd.DeepCopy()
	old := s.get(xrd.Name)
	if old != nil && old.gvk == gvk && old.uid == xrd.UID {
		old.terminating.Store(meta.WasDeleted(xrd))
		return old, old.Redefine(xrd)
	}

	s.stop(xrd.Name)
	k = &running{gvk: gvk, uid: xrd.UID}
	k.terminating.Store(meta.WasDeleted(xrd))
	// Under the lock, no call to Reconsider can fall between the first
	// selections and the Kind's entry in the map.
	s.mu.Lock()
	defer s.mu.Unlock()
	k.controllers, k.objects = s.start(xrd, gvk, func(watch.Event) {
		if k.terminating.Load() {
			s.kinds.requeue(xrd.Name)
		}
	})
	s.running[xrd.Name] = k
	return k, old != nil
}

func (s *side) stop(xrd string) {
	s.mu.Lock()
	k := s.running[xrd]
	delete(s.running, xrd)
	s.mu.Unlock()
	if k != nil {
		k.Stop()
	}
}

// stopAll is called once no XRD is being reconciled.
func (s *side) stopAll() {
	for _, xrd := range slices.Collect(maps.Keys(s.running)) {
		s.stop(xrd)
	}
}
