//go:build !linux

package devplane

import "syscall"

// Without a parent-death signal, children outlive a parent that is killed
// before it can stop them.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}
