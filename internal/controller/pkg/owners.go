package pkg

import (
	"slices"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func controllerRef(o client.Object, kind string) metav1.OwnerReference {
	return *metav1.NewControllerRef(o, pkgv1.SchemeGroupVersion.WithKind(kind))
}

// own adds or replaces references. A new controller demotes the old one.
func own(refs []metav1.OwnerReference, add ...metav1.OwnerReference) []metav1.OwnerReference {
	refs = slices.Clone(refs)
	for _, ref := range add {
		for i, old := range refs {
			if isController(ref) && isController(old) {
				refs[i] = plain(old)
			}
		}
		if i := slices.IndexFunc(refs, func(old metav1.OwnerReference) bool { return old.UID == ref.UID }); i < 0 {
			refs = append(refs, ref)
		} else if isController(ref) || isController(refs[i]) {
			refs[i] = ref
		}
	}
	return refs
}

func isController(ref metav1.OwnerReference) bool { return ref.Controller != nil && *ref.Controller }

func plain(ref metav1.OwnerReference) metav1.OwnerReference {
	ref.Controller = new(false)
	return ref
}
