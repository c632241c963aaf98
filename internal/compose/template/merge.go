package template

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/crossplane/crossplane-runtime/v2/pkg/fieldpath"
)

// mergeLive merges the value that the patch's path has in target into the one
// that it has in live, and stores the result in target. If target has none, or
// null, the live value stays, even under a policy without merge options.
func (p patch) mergeLive(target, live map[string]any) error {
	if !p.mergesLive {
		return nil
	}
	// A path that cannot be read, such as one with a wildcard, has nothing to merge.
	ours, _ := fieldpath.Pave(target).GetValue(p.to)
	theirs, _ := fieldpath.Pave(live).GetValue(p.to)
	if theirs == nil || ours != nil && p.merge == nil {
		return nil
	}
	if reflect.DeepEqual(ours, theirs) {
		// The library would merge two empty arrays into null, which deletes the
		// field until the next pass restores it.
		return nil
	}
	paved := fieldpath.Pave(target)
	err := paved.SetValue(p.to, theirs)
	if err == nil && ours != nil {
		err = mergeAt(paved, p.to, ours, p.merge)
	}
	if err != nil {
		return fmt.Errorf("cannot merge %s into the live value: %w", p.to, err)
	}
	return nil
}

func mergeAt(target *fieldpath.Paved, path string, value any, options *fieldpath.MergeOptions) error {
	if options == nil {
		return target.SetValue(path, value)
	}
	// The copy keeps the merge from sharing memory with the source. It also
	// turns a transform's 1.0 into the 1 that an object holds, so that the two
	// count as the same element.
	box := fieldpath.Pave(map[string]any{})
	if err := box.SetValue("value", value); err != nil {
		return err
	}
	value = box.UnstructuredContent()["value"]
	if existing, err := target.GetValue(path); err == nil && valueOf(options.AppendSlice) {
		value = dropPresent(value, existing)
	}
	return target.MergeValue(path, value, options)
}

// dropPresent removes from each array within value the elements that existing
// has at the same place. The library does so only at the top, so an array
// inside an object would grow on every pass.
func dropPresent(value, existing any) any {
	switch v := value.(type) {
	case []any:
		present, _ := existing.([]any)
		return slices.DeleteFunc(v, func(element any) bool {
			return slices.ContainsFunc(present, func(p any) bool { return reflect.DeepEqual(p, element) })
		})
	case map[string]any:
		present, _ := existing.(map[string]any)
		for key := range v {
			v[key] = dropPresent(v[key], present[key])
		}
	}
	return value
}
