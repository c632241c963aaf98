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

// Absent reports whether an error says that the object does not exist. A bare 404
// says only that its version is not served, and no event will follow that.
func Absent(err error) bool {
	return apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err)
}
