package pkg

import (
	"context"
	"fmt"
	"slices"

	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
	apimeta "k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
	"github.com/stillplane/stillplane/internal/controller/fnref"
)

const (
	// indexFunction files a pipeline under the Functions of its images.
	indexFunction = "stillplane.function"
	pageSize      = 200
)

// A pipelineKind is a kind of object whose steps can name images.
type pipelineKind struct {
	object client.Object
	list   client.ObjectList
}

// pipelines tells which images steps name.
type pipelines struct {
	// cache is the manager's, which has the CompositionRevisions anyway.
	cache cache.Cache
	live  client.Reader
	// Only watched kinds cause an install, but any readable one prevents a delete.
	watched, readable []pipelineKind
}

func newPipelines(m *manager) (*pipelines, error) {
	all := []pipelineKind{
		{&v1.CompositionRevision{}, &v1.CompositionRevisionList{}},
		{&opsv1alpha1.Operation{}, &opsv1alpha1.OperationList{}},
		{&opsv1alpha1.CronOperation{}, &opsv1alpha1.CronOperationList{}},
		{&opsv1alpha1.WatchOperation{}, &opsv1alpha1.WatchOperationList{}},
	}
	p := &pipelines{cache: m.Manager.GetCache(), live: m.Live, watched: all[:1], readable: all[:1]}
	if m.operationsGranted {
		p.readable = all
	}
	if m.Operations {
		p.watched = p.readable
	}
	for _, k := range p.watched {
		// Before the manager starts, this only takes a note.
		if err := p.cache.IndexField(context.Background(), k.object, indexFunction, functionsIn); err != nil {
			return nil, fmt.Errorf("cannot index %T: %w", k.object, err)
		}
	}
	return p, nil
}

func imagesIn(o runtime.Object) (images []string) {
	var steps []opsv1alpha1.PipelineStep
	switch o := o.(type) {
	case *v1.CompositionRevision:
		if o.Spec.EffectiveMode() == v1.ModeResources {
			return nil
		}
		for _, step := range o.Spec.Pipeline {
			images = append(images, fnref.Key(step.Function))
		}
	case *opsv1alpha1.Operation:
		steps = o.Spec.Pipeline
	case *opsv1alpha1.CronOperation:
		steps = o.Spec.OperationTemplate.Spec.Pipeline
	case *opsv1alpha1.WatchOperation:
		steps = o.Spec.OperationTemplate.Spec.Pipeline
	}
	for _, step := range steps {
		images = append(images, fnref.Key(step.Function))
	}
	return slices.DeleteFunc(images, func(key string) bool { return key == "" || fnref.Check(key) != nil })
}

func functionsIn(o client.Object) (names []string) {
	for _, image := range imagesIn(o) {
		names = append(names, functionFor(image))
	}
	return names
}

func (p *pipelines) sources() (sources []source.Source) {
	route := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) (requests []reconcile.Request) {
		for _, name := range functionsIn(o) {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKey{Name: name}})
		}
		return requests
	})
	// An object that is replaced while the watch is down shows as an update.
	edited := predicate.Or[client.Object](predicate.GenerationChangedPredicate{}, changed(func(o client.Object) any { return o.GetUID() }))
	for _, k := range p.watched {
		sources = append(sources, source.Kind(p.cache, k.object, route, edited))
	}
	return sources
}

// functions returns the Functions of all the images that steps name.
func (p *pipelines) functions(ctx context.Context) (names []string) {
	for _, k := range p.watched {
		list := k.list.DeepCopyObject().(client.ObjectList)
		// A cached list fails only while shutting down.
		_ = p.cache.List(ctx, list, client.UnsafeDisableDeepCopy)
		items, _ := apimeta.ExtractList(list)
		for _, item := range items {
			names = append(names, functionsIn(item.(client.Object))...)
		}
	}
	return names
}

// images returns those of one Function that steps name, as the cache has it.
func (p *pipelines) images(ctx context.Context, function string) (sets.Set[string], error) {
	found := sets.New[string]()
	for _, k := range p.watched {
		if _, err := k.gather(ctx, p.cache, function, found, client.MatchingFields{indexFunction: function}, client.UnsafeDisableDeepCopy); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// confirm is images as the API server has it.
func (p *pipelines) confirm(ctx context.Context, function string) (sets.Set[string], error) {
	found := sets.New[string]()
	for _, k := range p.readable {
		for next, more := "", true; more; more = next != "" {
			var err error
			if next, err = k.gather(ctx, p.live, function, found, client.Limit(pageSize), client.Continue(next)); err != nil {
				return nil, err
			}
		}
	}
	return found, nil
}

// gather adds a Function's images from one list, and returns the next page's token.
func (k pipelineKind) gather(ctx context.Context, from client.Reader, function string, found sets.Set[string], options ...client.ListOption) (string, error) {
	list := k.list.DeepCopyObject().(client.ObjectList)
	if err := from.List(ctx, list, options...); err != nil {
		return "", fmt.Errorf("cannot list the pipelines that name images: %w", err)
	}
	return list.GetContinue(), apimeta.EachListItem(list, func(o runtime.Object) error {
		found.Insert(slices.DeleteFunc(imagesIn(o), func(image string) bool { return functionFor(image) != function })...)
		return nil
	})
}
