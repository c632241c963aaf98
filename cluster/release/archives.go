package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
)

type archivesCmd struct {
	inputs

	Out string `help:"Directory to write to." placeholder:"DIR" required:""`
}

func (c *archivesCmd) Run() error {
	binaries, err := readBinaries(c.Binaries)
	if err != nil {
		return err
	}
	license, err := os.ReadFile(c.License)
	if err != nil {
		return err
	}
	var sums []byte
	for _, b := range binaries {
		name := fmt.Sprintf("stillplane_%s_%s_%s", c.Release, b.os, b.arch)
		data, err := tree{name + "/crossplane": executable(b.data), name + "/LICENSE": file(license)}.tarGzip()
		if err != nil {
			return err
		}
		if err := save(filepath.Join(c.Out, name+".tar.gz"), data); err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s.tar.gz\n", sha256.Sum256(data), name)
	}
	fmt.Print(string(sums))
	return save(filepath.Join(c.Out, "SHA256SUMS"), sums)
}
