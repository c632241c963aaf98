package composite

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	"github.com/crossplane/crossplane-runtime/v2/pkg/xcrd"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/watch"
)

// collect deletes the resources that are leaving, if they are ours to delete. It
// returns those that the XR is to wait out.
func (p *pass) collect(ctx context.Context, leaving []found) (going []found, err error) {
	var doomed []found
	for _, f := range leaving {
		ref, terminating := compose.RefTo(f.object), meta.WasDeleted(f.object)
		// Both kinds may stand for one cloud resource, which a delete would destroy.
		replaced := !terminating && slices.ContainsFunc(p.tasks, func(t *task) bool { return t.Name == f.name })
		if replaced {
			p.warn(compose.ReasonCompose, fmt.Sprintf("Composed resource %q is now another object. The %s named %s is no longer managed, and was not deleted", f.name, ref.Kind, ref.Name))
		}
		if replaced || !p.controls(f.object) {
			continue
		}
		if !terminating {
			doomed = append(doomed, f)
		}
		if p.retains() {
			going, p.going = append(going, f), append(p.going, f.name)
			if p.memory.dropped == nil {
				p.memory.dropped = map[compose.Identity]bool{}
			}
			p.memory.dropped[ref.Identity()] = true
		}
	}
	if len(doomed) == 0 {
		return going, nil
	}
	if err := p.confirm(ctx); err != nil {
		return nil, err
	}
	var mu sync.Mutex
	inParallel(doomed, func(f found) {
		// It skips the pair's throttle: while it waited there, what was confirmed could change.
		failure := p.commit(ctx, func(ctx context.Context) error { return p.guard(func() error { return p.delete(ctx, f) }) })
		mu.Lock()
		defer mu.Unlock()
		switch {
		case failure == nil:
			// Only the next pass can watch an object that has lost its label.
			p.followUp = p.followUp || p.retains()
		case p.deleting() && inUse(failure):
			// That is the order at work. The end of the Usage changes the object,
			// which the next pass watches if it has just lost its label.
			p.followUp = p.followUp || p.unlabels(f.object)
			p.events = append(p.events, compose.Event{Reason: compose.ReasonDelete, Message: failure.Error()})
		case err == nil || failure.Error() < err.Error():
			err = failure
		}
	})
	return going, err
}

// inUse reports whether a Usage refused a deletion.
func inUse(err error) bool {
	return apierrors.IsConflict(err) && strings.Contains(err.Error(), "This resource is in-use by")
}

func (p *pass) delete(ctx context.Context, f found) error {
	object := f.object
	err := p.tryDelete(ctx, f.informer, object)
	// A provider may restamp a status more often than a pass takes. Any other
	// change could alter the plan.
	for try := 0; apply.Overtaken(err) && try < 3; try++ {
		object, _ = f.informer.Live(ctx, watch.NameOf(object))
		if object == nil || object.GetUID() != f.object.GetUID() || apply.Content(object.Object) != apply.Content(f.object.Object) {
			break
		}
		err = p.tryDelete(ctx, f.informer, object)
	}
	switch {
	case err == nil || apply.Absent(err):
		if p.retains() {
			// The next pass must not find it alive, however far the watch lags.
			_, _ = f.informer.Live(ctx, watch.NameOf(f.object))
		}
		p.pair.metrics.wrote(writeDeleted)
		return nil
	case apply.Overtaken(err):
		return errStale
	}
	p.pair.metrics.wrote(writeFailed)
	return fmt.Errorf("cannot delete composed resource %q, which is no longer desired: %w", f.name, p.Explain(err, f.informer, f.object.GetNamespace(), "patch", "delete"))
}

// nested reports whether an object is an XR that tears itself down.
func (p *pass) nested(o *unstructured.Unstructured) bool {
	return p.Catalog.DeletionPolicies && compose.Waits(compose.RecordedDeletionPolicy(o))
}

// unlabels reports whether an object is to lose its labels, which keeps selectors
// from picking it up while it is going. A nested XR needs them to compose. And
// when everything goes at once, they are what has a Usage outlast its user.
func (p *pass) unlabels(o *unstructured.Unstructured) bool {
	all := p.deleting() && len(p.tasks) == 0
	return !all && !p.nested(o) && o.GetLabels()[xcrd.LabelKeyNamePrefixForComposed] != ""
}

// tryDelete deletes an object, provided that it is still as given.
func (p *pass) tryDelete(ctx context.Context, inf *watch.Informer, o *unstructured.Unstructured) error {
	client := inf.Client(o.GetNamespace())
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(o.GetUID())), PropagationPolicy: new(metav1.DeletePropagationForeground)}
	// In the foreground, Kubernetes would take a nested XR's teardown from it.
	if p.nested(o) || p.plan.Merge {
		options.PropagationPolicy = new(metav1.DeletePropagationBackground)
	}
	if !p.unlabels(o) {
		options.Preconditions.ResourceVersion = new(o.GetResourceVersion())
		return client.Delete(ctx, o.GetName(), options)
	}

	labels := map[string]any{xcrd.LabelKeyNamePrefixForComposed: nil, xcrd.LabelKeyClaimName: nil, xcrd.LabelKeyClaimNamespace: nil}
	unlabelled, err := apply.MergePatch(ctx, client, o, map[string]any{"metadata": map[string]any{"labels": labels}})
	if err != nil {
		return err
	}
	p.deps.Wrote(inf, unlabelled)
	return client.Delete(ctx, o.GetName(), options)
}
