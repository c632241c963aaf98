package apply

import (
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// Overtaken reports whether a write failed because the object is not the one,
// or not in the state, that was read. An event is then on its way.
func Overtaken(err error) bool {
	if err == nil || strings.Contains(err.Error(), "admission webhook") {
		return false // A webhook may refuse with any code, as that of Usages does.
	}
	return apierrors.IsConflict(err) || apierrors.IsInvalid(err) && strings.Contains(err.Error(), "metadata.uid")
}
