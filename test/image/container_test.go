//go:build linux

package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// runtimeName, as the command's name, makes the test binary a container's first process.
	runtimeName = "container-runtime"
	// socketsInside is where a container has the directory of Unix sockets that is its network.
	socketsInside = "/dev/sockets"
)

// A container is a program under a read-only root, in namespaces of its own.
// Its network is a loopback, so it can use any port and reach no real host.
type container struct {
	Root      string
	Args, Env []string
	UID, GID  int
	Mounts    []mount

	// Sockets is a directory. A port in Out leads to the socket of its number
	// there, and the socket that is a key of In leads to that port.
	Sockets string
	Out     []string
	In      map[string]string
}

type mount struct {
	From, To string
	ReadOnly bool
}

func (c container) command() (*exec.Cmd, error) {
	spec, err := json.Marshal(c)
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{runtimeName, string(spec)}, Env: []string{},
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: c.UID, HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: c.GID, HostID: os.Getegid(), Size: 1}},
			// A user other than root would otherwise lose these at exec.
			AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN},
		},
	}, err
}

// Capabilities belong to a thread, and init stays on one.
func init() {
	if os.Args[0] != runtimeName {
		return
	}
	var c container
	err := json.Unmarshal([]byte(os.Args[1]), &c)
	for _, step := range []func() error{c.mount, c.enter, c.connect, c.run} {
		if err == nil {
			err = step()
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "container:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (c *container) mount() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("cannot detach from the host's mounts: %w", err)
	}
	mounts := []mount{{From: c.Root, To: "/"}, {From: "/dev/null", To: "/dev/null"}, {From: c.Sockets, To: socketsInside}}
	for _, m := range append(mounts, c.Mounts...) {
		if err := m.bind(filepath.Join(c.Root, m.To)); err != nil {
			return fmt.Errorf("cannot mount %s: %w", m.To, err)
		}
	}
	proc := filepath.Join(c.Root, "proc")
	if err := os.MkdirAll(proc, 0o755); err != nil {
		return err
	}
	// A host that masks parts of its own /proc forbids this, and core does without.
	_ = unix.Mount("proc", proc, "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	return makeReadOnly(c.Root)
}

func (m mount) bind(target string) error {
	source, err := os.Stat(m.From)
	if err != nil {
		return err
	}
	if source.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else if err = os.MkdirAll(filepath.Dir(target), 0o755); err == nil {
		err = os.WriteFile(target, nil, 0o644)
	}
	if err == nil {
		err = unix.Mount(m.From, target, "", unix.MS_BIND, "")
	}
	if err == nil && m.ReadOnly {
		err = makeReadOnly(target)
	}
	return err
}

func makeReadOnly(path string) error {
	return unix.MountSetattr(unix.AT_FDCWD, path, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

func (c *container) enter() error {
	if err := errors.Join(unix.Chdir(c.Root), unix.PivotRoot(".", ".")); err != nil {
		return fmt.Errorf("cannot change the root: %w", err)
	}
	if err := errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/")); err != nil {
		return fmt.Errorf("cannot leave the host's files: %w", err)
	}
	if !errors.Is(os.Mkdir("/tmp/probe", 0o755), unix.EROFS) {
		return errors.New("/tmp is not read-only")
	}
	return nil
}

func (c *container) connect() error {
	lo, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	lo.SetUint16(unix.IFF_UP)
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	errs := []error{unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo)}
	for _, port := range c.Out {
		_, err := relay("127.0.0.1:"+port, filepath.Join(socketsInside, port))
		errs = append(errs, err)
	}
	for socket, port := range c.In {
		// Not the address that a server bound only to loopback would have.
		_, err := relay(filepath.Join(socketsInside, socket), "127.0.0.2:"+port)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (c *container) run() error {
	if err := unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0); err != nil {
		return fmt.Errorf("cannot drop capabilities: %w", err)
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	// SIGTERM goes to a whole process group, and the program must get only one.
	cmd := &exec.Cmd{Path: c.Args[0], Args: c.Args, Env: c.Env, Stdout: os.Stdout, Stderr: os.Stderr, SysProcAttr: &syscall.SysProcAttr{Setpgid: true}}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Process.Signal(<-stop) }() // It may have ended by itself.
	return cmd.Wait()
}

// network tells a socket's path from a TCP address.
func network(address string) string {
	if strings.HasPrefix(address, "/") {
		return "unix"
	}
	return "tcp"
}

// relay passes connections from one address to another, until the listener is closed.
func relay(from, to string) (net.Listener, error) {
	l, err := net.Listen(network(from), from)
	if err != nil {
		return nil, err
	}
	pipe := func(dst, src net.Conn) {
		_, _ = io.Copy(dst, src) // The two ends notice a failure.
		_ = dst.Close()
	}
	go func() {
		for caller, err := l.Accept(); err == nil; caller, err = l.Accept() {
			server, err := net.Dial(network(to), to)
			if err != nil {
				_ = caller.Close()
				continue
			}
			go pipe(caller, server)
			go pipe(server, caller)
		}
	}()
	return l, nil
}
