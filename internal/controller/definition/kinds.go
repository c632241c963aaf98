package definition

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/controller/composite"
	"github.com/stillplane/stillplane/internal/watch"
)

// Kinds are the running controllers of every XRD.
type Kinds struct {
	engine *composite.Engine
	ctx    context.Context
	// requeue asks for an XRD to be reconciled.
	requeue func(xrd string)

	mu      sync.Mutex
	running map[string]*running
}

type running struct {
	*composite.Kind
	uid         types.UID
	terminating atomic.Bool
}

// Reconsider is called when the named Composition or a revision of it changes.
func (ks *Kinds) Reconsider(composition string) {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	for _, k := range ks.running {
		k.Reconsider(composition)
	}
}

func (ks *Kinds) get(xrd string) *running {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	return ks.running[xrd]
}

// run makes sure that the XRD's controllers run, on the version that the CRD
// stores, and reports whether they had been running an earlier definition.
func (ks *Kinds) run(xrd *xpv1.CompositeResourceDefinition, crd *extv1.CustomResourceDefinition) (kind *composite.Kind, edited bool) {
	gvk := schema.GroupVersionKind{Group: crd.Spec.Group, Kind: crd.Spec.Names.Kind}
	for _, v := range crd.Spec.Versions {
		if v.Storage {
			gvk.Version = v.Name
		}
	}
	xrd = xrd.DeepCopy()
	old := ks.get(xrd.Name)
	if old != nil && old.GVK == gvk && old.uid == xrd.UID {
		old.terminating.Store(meta.WasDeleted(xrd))
		return old.Kind, old.Redefine(xrd)
	}

	ks.stop(xrd.Name)
	k := &running{uid: xrd.UID}
	k.terminating.Store(meta.WasDeleted(xrd))
	// Under the lock, no call to Reconsider can fall between the first
	// selections and the Kind's entry in the map.
	ks.mu.Lock()
	defer ks.mu.Unlock()
	k.Kind = ks.engine.Start(ks.ctx, xrd, gvk, func(watch.Event) {
		if k.terminating.Load() {
			ks.requeue(xrd.Name)
		}
	})
	ks.running[xrd.Name] = k
	return k.Kind, old != nil
}

func (ks *Kinds) stop(xrd string) {
	ks.mu.Lock()
	k := ks.running[xrd]
	delete(ks.running, xrd)
	ks.mu.Unlock()
	if k != nil {
		k.Stop()
	}
}
