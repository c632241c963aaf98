package usage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// release ends a terminating Usage. The finalizer comes off last, so whatever a
// restart interrupts is taken up again, the replay included.
func (p *pass) release(ctx context.Context) error {
	waits, err := p.waitsForUser(ctx, p.u)
	if err != nil {
		return failure{"GetUsingResource", err}
	}
	if err := p.settleUsed(ctx, waits); err != nil {
		return err
	}
	if waits {
		p.report(corev1.EventTypeNormal, "WaitingUsingDeleted", fmt.Sprintf("Waiting for the using resource, %s, to be deleted", p.u.by))
		return nil
	}
	rest := slices.DeleteFunc(p.u.GetFinalizers(), func(f string) bool { return f == finalizer })
	if err := p.patch(ctx, map[string]any{"metadata": map[string]any{"finalizers": rest}}); err != nil {
		return failure{"RemoveFinalizer", err}
	}
	return nil
}

func (p *pass) waitsForUser(ctx context.Context, u *usage) (bool, error) {
	if !u.outlastsUser() {
		return false, nil
	}
	user, err := p.read(ctx, u.by, "")
	if errors.Is(err, errNoSuchObject) {
		return false, nil
	}
	return user != nil, err
}

// settleUsed keeps the used object protected while this Usage waits or another
// holds it, and otherwise frees it.
func (p *pass) settleUsed(ctx context.Context, waits bool) error {
	defer p.lockUsed()()
	used, err := p.readUsed(ctx)
	switch {
	case err != nil && !errors.Is(err, errNoSuchObject):
		return failure{"GetUsedResource", err}
	case used == nil:
		return nil
	case waits:
		return p.label(ctx, used, true)
	case p.heldByAnother(ctx, used):
		return nil
	}
	if err := p.label(ctx, used, false); err != nil {
		return err
	}
	return p.replay(ctx, used)
}

// heldByAnother leaves out the Usages that are free to go as well. If they
// counted, two that are deleted together would each leave the label, and the
// replay, to the other.
func (p *pass) heldByAnother(ctx context.Context, used *object) bool {
	return slices.ContainsFunc(p.index.usagesOf(used.Unstructured), func(other *usage) bool {
		if other.key == p.u.key || other.terminating() && !other.finalized() {
			return false
		}
		if !other.terminating() {
			return true
		}
		waits, err := p.waitsForUser(ctx, other)
		return waits || err != nil
	})
}

// replay repeats a deletion that the webhook refused.
func (p *pass) replay(ctx context.Context, used *object) error {
	policy, attempted := used.GetAnnotations()[annotationAttempt]
	if replay := p.u.spec.ReplayDeletion; replay == nil || !*replay || !attempted || used.GetDeletionTimestamp() != nil {
		return nil
	}
	// The version as well, in case the annotation has just been withdrawn.
	err := used.inf.Client(used.GetNamespace()).Delete(ctx, used.GetName(), metav1.DeleteOptions{
		PropagationPolicy: new(metav1.DeletionPropagation(policy)),
		Preconditions:     &metav1.Preconditions{UID: new(used.GetUID()), ResourceVersion: new(used.GetResourceVersion())},
	})
	if client.IgnoreNotFound(err) != nil {
		return failure{"ReplayDeletion", fmt.Errorf("cannot replay the deletion of %s (set spec.replayDeletion to false to give up): %w", p.u.of, err)}
	}
	return nil
}
