package composite

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/crossplane/crossplane-runtime/v2/pkg/xcrd"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/spin"
	"github.com/stillplane/stillplane/internal/watch"
)

// A membership is how the set of an XR's resources is to change.
type membership struct {
	// leaving are no longer desired. held are not either, but are to stay.
	leaving, held []found

	// writes describe the change to the spin tracker, once it is made.
	writes []spin.Write
}

func existence(present bool) []apply.Change {
	c := apply.Change{Path: spin.PathExistence}
	if present {
		c.Want = 1
	} else {
		c.Have = 1
	}
	return []apply.Change{c}
}

// reviewMembership finds what comes and what goes. When that spins, a delete and
// the create that would replace it are held together, so the object stays.
func (p *pass) reviewMembership(ctx context.Context) membership {
	desired := make(map[compose.Identity]bool, len(p.tasks))
	var names []any
	var joining []*task
	for _, t := range p.tasks {
		desired[t.ref.Identity()], names = true, append(names, t.Name)
		if t.err == nil && p.observed.byName[t.Name] == nil && !p.observed.referred[t.ref.Identity()] {
			joining = append(joining, t)
		}
	}
	gone := slices.DeleteFunc(slices.Clone(p.observed.found), func(f found) bool { return desired[compose.RefTo(f.object).Identity()] })
	replaces := func(t *task, f found) bool { return t.ref.GVK() == f.object.GroupVersionKind() }

	var m membership
	// review reports whether a change to the set of names may go ahead.
	review := func(path string, example string) bool {
		w := p.newWrite(ctx, spin.Subject{Part: spin.PartNames}, p.live)
		w.Changes = []apply.Change{{Path: path, Want: apply.Hash(names), Owned: true}}
		w.Author = func(apply.Change) string { return p.plan.Author(example, nil) }
		if p.review(w).Hold {
			return false
		}
		m.writes = append(m.writes, w)
		return true
	}

	var swapped, grown []*task
	for _, t := range joining {
		subject := spin.Subject{Part: spin.PartResource, Name: t.Name}
		switch {
		case slices.ContainsFunc(gone, func(f found) bool { return replaces(t, f) }):
			swapped = append(swapped, t)
		case p.history.Knows(subject):
			m.writes = append(m.writes, spin.Write{Subject: subject, Object: t.Object, Changes: existence(true)})
		default:
			grown = append(grown, t)
		}
	}
	holdSwap := len(swapped) > 0 && !review(spin.PathNames, swapped[0].Name)
	if holdSwap {
		withhold(swapped)
	}
	if len(grown) > 0 && !review(spin.PathCount, grown[0].Name) {
		withhold(grown)
	}

	for _, f := range gone {
		hold := holdSwap
		if !slices.ContainsFunc(swapped, func(t *task) bool { return replaces(t, f) }) {
			w := p.newWrite(ctx, spin.Subject{Part: spin.PartResource, Name: f.name}, f.object)
			w.Changes = existence(false)
			if hold = p.review(w).Hold; !hold {
				m.writes = append(m.writes, w)
			}
		}
		if hold {
			m.held = append(m.held, f)
		} else {
			m.leaving = append(m.leaving, f)
		}
	}
	return m
}

func withhold(tasks []*task) {
	for _, t := range tasks {
		t.withheld, t.request, t.shed = true, nil, nil
	}
}

func (p *pass) recordMembership(m membership) {
	for _, w := range m.writes {
		p.history.Wrote(w, nil)
	}
}

// collect deletes the resources that are leaving, if they are ours to delete.
func (p *pass) collect(ctx context.Context, leaving []found) error {
	var doomed []found
	for _, f := range leaving {
		ref := compose.RefTo(f.object)
		switch {
		case slices.ContainsFunc(p.tasks, func(t *task) bool { return t.Name == f.name }):
			// Both kinds may stand for one cloud resource, which a delete would destroy.
			p.warn(compose.ReasonCompose, fmt.Sprintf("Composed resource %q is now another object. The %s named %s is no longer managed, and was not deleted", f.name, ref.Kind, ref.Name))
		case metav1.IsControlledBy(f.object, p.live) && f.object.GetDeletionTimestamp() == nil:
			doomed = append(doomed, f)
		}
	}
	if len(doomed) == 0 {
		return nil
	}
	if err := p.confirm(ctx); err != nil {
		return err
	}
	var mu sync.Mutex
	var first error
	inParallel(doomed, func(f found) {
		if err := p.commit(ctx, func(ctx context.Context) error { return p.delete(ctx, f) }); err != nil {
			mu.Lock()
			defer mu.Unlock()
			if first == nil || err.Error() < first.Error() {
				first = err
			}
		}
	})
	return first
}

func (p *pass) delete(ctx context.Context, f found) error {
	client := f.informer.Client(f.object.GetNamespace())
	object, err := p.unlabel(ctx, f)
	if err == nil {
		p.deps.Wrote(f.informer, object)
		propagation := metav1.DeletePropagationForeground
		if p.plan.Merge {
			propagation = metav1.DeletePropagationBackground
		}
		err = client.Delete(ctx, object.GetName(), metav1.DeleteOptions{
			Preconditions:     metav1.NewUIDPreconditions(string(object.GetUID())),
			PropagationPolicy: &propagation,
		})
	}
	switch {
	case err == nil || apierrors.IsNotFound(err):
		p.pair.metrics.wrote(writeDeleted)
		return nil
	case apply.Overtaken(err):
		return errStale
	}
	p.pair.metrics.wrote(writeFailed)
	return fmt.Errorf("cannot delete composed resource %q, which is no longer desired: %w", f.name, p.Explain(err, f.informer, f.object.GetNamespace(), "patch", "delete"))
}

// unlabel keeps selectors from picking an object up while it is going.
func (p *pass) unlabel(ctx context.Context, f found) (*unstructured.Unstructured, error) {
	object := f.object
	for try := 0; ; try++ {
		labels := map[string]any{xcrd.LabelKeyNamePrefixForComposed: nil, xcrd.LabelKeyClaimName: nil, xcrd.LabelKeyClaimNamespace: nil}
		result, err := apply.MergePatch(ctx, f.informer.Client(object.GetNamespace()), object, map[string]any{"metadata": map[string]any{"labels": labels}})
		if !apply.Overtaken(err) {
			return result, err
		}
		// A provider may restamp a status more often than a pass takes. Any other
		// change could alter the plan.
		object, _ = f.informer.Live(ctx, watch.NameOf(object))
		if object == nil || try == 3 || object.GetUID() != f.object.GetUID() || apply.Content(object.Object) != apply.Content(f.object.Object) {
			return nil, err
		}
	}
}
