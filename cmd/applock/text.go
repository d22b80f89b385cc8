package main

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
)

// printable escapes what a terminal would act on or hide. The escapes are valid in a JSON string.
func printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	return safe.String()
}

func printJSON[T any](value T) error {
	line, err := json.Marshal(value)
	if err == nil {
		_, err = fmt.Println(printable(string(line)))
	}
	return err
}
