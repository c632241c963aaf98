package usage

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/controller/rights"
	"github.com/stillplane/stillplane/internal/watch"
)

// An index finds the Usages of an object. Every replica has one, since every
// replica serves the webhook.
type index struct {
	// granted are the kinds that core may use. The others have no informer.
	granted   []int
	informers [len(kinds)]*watch.Informer

	mu      sync.Mutex
	targets map[key]target
	keys    map[target]map[key]struct{}
}

// newIndex leaves out the kinds of protection.crossplane.io unless told otherwise.
func newIndex(hub *watch.Hub, protection bool) (x *index, stop func()) {
	x = &index{targets: map[key]target{}, keys: map[target]map[key]struct{}{}}
	// A listener can be called before Listen returns, and refresh needs the
	// informers, so they are acquired first.
	release := func() {}
	for kind, k := range kinds {
		if k.Group == rights.Protection.Group && !protection {
			continue
		}
		x.granted = append(x.granted, kind)
		inf, stop := hub.Listen(watch.Key{GVK: k.GroupVersionKind}, func(watch.Event) {})
		x.informers[kind], release = inf, both(release, stop)
	}
	// The controller reports a Usage that cannot be decoded.
	return x, both(release, x.listen(hub, func(k key) { _, _ = x.refresh(k) }))
}

// listen calls fn for each Usage that exists or changes.
func (x *index) listen(hub *watch.Hub, fn func(key)) (stop func()) {
	stop = func() {}
	for _, kind := range x.granted {
		_, next := hub.Listen(watch.Key{GVK: kinds[kind].GroupVersionKind}, func(e watch.Event) { fn(key{kind, e.Name}) })
		stop = both(stop, next)
	}
	return stop
}

func both(a, b func()) func() { return func() { a(); b() } }

// ready returns nil once the index is complete.
func (x *index) ready(ctx context.Context) error {
	for _, kind := range x.granted {
		if err := x.informers[kind].Ready(ctx); err != nil && !unavailable(err) {
			return err
		}
	}
	return nil
}

// unavailable reports whether core cannot have Usages of some kind. Its CRD, or
// core's right to it, may go while core runs, and the other kinds must work on.
func unavailable(err error) bool {
	_, unknown := errors.AsType[*watch.UnknownKindError](err)
	return unknown || apierrors.IsForbidden(err) || apierrors.IsNotFound(err)
}

func (x *index) cached(k key) (*usage, error) {
	o := x.informers[k.kind].Cached(k.NamespacedName)
	if o == nil {
		return nil, nil
	}
	return parse(k.kind, o)
}

// refresh returns a Usage, or nil, and files it under its present target. It
// reads under the lock, so that no caller can file an older state than another.
func (x *index) refresh(k key) (*usage, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	u, err := x.cached(k)
	if old, filed := x.targets[k]; filed {
		delete(x.targets, k)
		if delete(x.keys[old], k); len(x.keys[old]) == 0 {
			delete(x.keys, old)
		}
	}
	if u != nil && u.of.Name != "" {
		t := u.target()
		if x.keys[t] == nil {
			x.keys[t] = map[key]struct{}{}
		}
		x.targets[k], x.keys[t][k] = t, struct{}{}
	}
	return u, err
}

// usagesOf returns the Usages that name an object, terminating or not, in no
// order.
func (x *index) usagesOf(o *unstructured.Unstructured) []*usage {
	x.mu.Lock()
	keys := slices.Collect(maps.Keys(x.keys[targetOf(o)]))
	x.mu.Unlock()
	var found []*usage
	for _, k := range keys {
		if u, _ := x.cached(k); u != nil && u.names(o) {
			found = append(found, u)
		}
	}
	return found
}
