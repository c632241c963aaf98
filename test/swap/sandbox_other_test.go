//go:build !linux

package swap

import "testing"

func sandboxed(t *testing.T) bool {
	unavailable(t, "only Linux has them")
	return false
}
