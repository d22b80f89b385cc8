package analyzer

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/constant"
	"go/types"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/tools/go/analysis"
)

// checkTemplates checks the constant templates of an AppLocks method against its receiver.
func (c checker) checkTemplates(method *ast.FuncDecl) {
	if method.Name.Name != "AppLocks" || method.Recv == nil {
		return
	}
	model := c.TypesInfo.TypeOf(method.Recv.List[0].Type)
	var columns []column
	for _, t := range c.withEmbedders(model) {
		columns = append(columns, columnsOf(t, "", nil)...)
	}
	if len(columns) == 0 { // it is no model, but for other packages' models to embed
		return
	}
	for node := range ast.Preorder(method) {
		literal, ok := node.(*ast.CompositeLit)
		if !ok || !isNamed(c.TypesInfo.TypeOf(literal), applockPath, "Template") {
			continue
		}
		for _, element := range literal.Elts {
			if pair, keyed := element.(*ast.KeyValueExpr); keyed {
				element = pair.Value
			}
			if value := c.TypesInfo.Types[element].Value; value != nil && value.Kind() == constant.String {
				c.checkTemplate(element, constant.StringVal(value), types.ExprString(method.Recv.List[0].Type), columns)
			}
		}
	}
}

func (c checker) checkTemplate(e ast.Expr, template, model string, columns []column) {
	for segment := range strings.SplitSeq(template, ":") {
		if !strings.ContainsAny(segment, "{}") {
			continue
		}
		name := strings.Trim(segment, "{}")
		if segment != "{"+name+"}" || strings.ContainsAny(name, "{}") {
			c.report(e, fmt.Sprintf("template %q has a stray brace: a placeholder fills a whole segment, as in invoice:{ID}", template), "")
			return
		}
		if slices.ContainsFunc(columns, func(f column) bool { return f.isCalled(name) }) {
			continue
		}
		message, fix := fmt.Sprintf("template %q names no field of %s: {%s}", template, strings.TrimPrefix(model, "*"), name), ""
		var edits []analysis.TextEdit
		if i := slices.IndexFunc(columns, func(f column) bool { return fold(f.field) == fold(name) }); i >= 0 {
			fix = "Write {" + columns[i].field + "}"
			if _, inPlace := e.(*ast.BasicLit); inPlace {
				edits = append(edits, replace(e, strconv.Quote(strings.ReplaceAll(template, segment, "{"+columns[i].field+"}"))))
			}
		}
		c.report(e, message, fix, edits...)
	}
}

// withEmbedders returns t and the package's types that embed it, as they get its method and may have the field.
func (c checker) withEmbedders(t types.Type) []types.Type {
	method, _, _ := types.LookupFieldOrMethod(t, true, c.Pkg, "AppLocks")
	all := []types.Type{t}
	for _, name := range c.Pkg.Scope().Names() {
		if other, ok := c.Pkg.Scope().Lookup(name).(*types.TypeName); ok {
			if found, _, _ := types.LookupFieldOrMethod(other.Type(), true, c.Pkg, "AppLocks"); found == method {
				all = append(all, other.Type())
			}
		}
	}
	return all
}

// column is a field that GORM may store.
type column struct {
	field string
	// prefix comes from embedding, and tagged is the column's name if a tag gives one.
	prefix, tagged string
}

// isCalled takes any spelling that a naming strategy may give the column, as that is set at run time.
func (f column) isCalled(name string) bool {
	if f.tagged != "" {
		return name == f.field || name == f.prefix+f.tagged
	}
	likeColumn := name == strings.ToLower(name) || strings.Contains(name, "_")
	return name == f.field || likeColumn && fold(name) == fold(f.prefix+f.field)
}

func fold(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

func columnsOf(t types.Type, prefix string, within []*types.Struct) (columns []column) {
	if pointer, ok := t.Underlying().(*types.Pointer); ok {
		t = pointer.Elem()
	}
	fields, ok := t.Underlying().(*types.Struct)
	if !ok || slices.Contains(within, fields) {
		return nil
	}
	for i := range fields.NumFields() {
		field, tag := fields.Field(i), gormTag(fields.Tag(i))
		if ignore := tag["-"]; !field.Exported() || ignore == "-" || ignore == "all" {
			continue
		}
		columns = append(columns, column{field: field.Name(), prefix: prefix, tagged: tag["column"]})
		if field.Embedded() || tag["embedded"] != "" {
			columns = append(columns, columnsOf(field.Type(), prefix+tag["embeddedprefix"], append(within, fields))...)
		}
	}
	return columns
}

// gormTag returns the settings of a field's tag. One without a value has its own key as that.
func gormTag(tag string) map[string]string {
	settings := map[string]string{}
	for setting := range strings.SplitSeq(reflect.StructTag(tag).Get("gorm"), ";") {
		key, value, _ := strings.Cut(setting, ":")
		key = strings.ToLower(strings.TrimSpace(key))
		settings[key] = cmp.Or(value, key)
	}
	return settings
}
