package selector

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/spin"
)

// store writes what the XR lacks in one conditional update, unless something
// keeps undoing that.
func (p *pass) store(ctx context.Context, sel *Selection) (Assignment, error) {
	// Most XRs are written once, when new, and need no history.
	if p.tracker == nil && sel.Patch != nil && p.xr.GetGeneration() > 1 {
		p.tracker = &spin.Tracker{}
	}
	if p.tracker == nil {
		return Assignment{}, p.save(ctx, sel)
	}

	composition := spin.Composition{Name: sel.CompositionName}
	if sel.Revision != nil {
		composition.Revision, composition.Labels = sel.Revision.Name, sel.Revision.Labels
	}
	history := p.tracker.Begin(spin.Setting{
		Now: time.Now(), Policies: p.Policies, XR: p.xr, Composition: composition,
		Inputs: spin.Inputs{User: apply.Hash([]any{string(p.xr.GetUID()), composition.Name, composition.Revision})},
	})
	var a Assignment
	var err error
	if sel.Patch != nil {
		w := spin.Write{Subject: spin.Subject{Part: spin.PartSelection}, Object: p.xr, Changes: p.changes(sel)}
		if a.Held = history.Review(w).Hold; !a.Held {
			if err = p.save(ctx, sel); err == nil {
				history.Wrote(w, nil)
			}
		}
	}
	p.due = history.Tend(err == nil)
	history.End(func(int64, bool) {})
	a.Episodes = p.tracker.Episodes()
	return a, err
}

func (p *pass) changes(sel *Selection) []apply.Change {
	changes := apply.Compare(p.xr, sel.Patch, apply.ManagerCore).Changes
	for i := range changes {
		changes[i].Managers = slices.DeleteFunc(changes[i].Managers, func(m string) bool { return m == apply.ManagerCore })
	}
	return changes
}

func (p *pass) save(ctx context.Context, sel *Selection) error {
	if sel.Patch == nil {
		return nil
	}
	if err := p.patch(ctx, sel.Patch); err != nil {
		return fmt.Errorf("cannot add composite resource finalizer, label and selection: %w", err)
	}
	p.Events.Emit(p.xr, sel.Events...)
	return nil
}
