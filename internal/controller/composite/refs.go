package composite

import (
	"context"
	"fmt"
	"slices"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/spin"
)

// refs lists the desired resources, and those others that are to stay listed.
func (p *pass) refs(others ...[]found) []compose.Ref {
	refs := make([]compose.Ref, 0, len(p.tasks))
	listed := make(map[compose.Identity]bool, len(p.tasks))
	add := func(r compose.Ref) {
		if !listed[r.Identity()] {
			listed[r.Identity()], refs = true, append(refs, r)
		}
	}
	for _, t := range p.tasks {
		// A ref that cannot be read would fail every later pass, even once the
		// Composition is put right. So none is added, but none is dropped either.
		switch id, observed := t.ref.Identity(), p.observed.byName[t.Name]; {
		case t.informer != nil && !t.withheld:
			add(t.ref)
		case p.observed.referred[id]:
			add(p.observed.refs[slices.IndexFunc(p.observed.refs, func(r compose.Ref) bool { return r.Identity() == id })])
		case p.plan.Merge && observed != nil:
			add(compose.RefTo(observed))
		case p.plan.Merge:
			// Anonymous templates find their objects by position.
			refs = append(refs, compose.Ref{APIVersion: t.ref.APIVersion, Kind: t.ref.Kind, Namespace: p.name.Namespace})
		}
	}
	for _, f := range slices.Concat(others...) {
		add(compose.RefTo(f.object))
	}
	if !p.plan.Merge {
		compose.SortRefs(refs)
	}
	return refs
}

func (p *pass) storeRefs(ctx context.Context, refs []compose.Ref, creating bool) error {
	if slices.Equal(refs, p.kind.layout.Refs(p.live)) {
		p.memory.refs = refs
		return nil
	}
	intent := apply.Skeleton(p.live)
	if err := p.kind.layout.SetRefs(intent, refs); err != nil {
		return fmt.Errorf("cannot set resourceRefs: %w", err)
	}
	w := spin.Write{Subject: spin.Subject{Part: spin.PartRefs}, Object: p.live, SameIntent: slices.Equal(refs, p.memory.refs)}
	if w.SameIntent {
		w.Changes = apply.Compare(p.live, intent, apply.ManagerComposite).Changes
		if !creating && p.review(w).Hold {
			return nil
		}
	}
	request := apply.Request{Intent: intent, Manager: apply.ManagerComposite, UID: p.live.GetUID(), ResourceVersion: p.live.GetResourceVersion()}
	if err := p.applyXR(ctx, request, nil); err != nil {
		return fmt.Errorf("cannot store resourceRefs: %w", err)
	}
	if w.SameIntent {
		p.history.Wrote(w, nil)
	}
	p.memory.refs, p.followUp = refs, true
	return nil
}
