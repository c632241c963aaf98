//go:build !linux

package swap

import "testing"

func sandboxed(t *testing.T) bool {
	t.Fatal("The test needs Linux's namespaces.")
	return false
}
