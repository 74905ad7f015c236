"""A kernel's type variables, sizes, parameters and outputs."""

from dataclasses import replace

from kdsl.diagnostics import ErrorList, SpecError, error, suggest
from kdsl.semantics import build, expr, operators
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element, ValueType
from kdsl.semantics.elaborate import Elaborator
from kdsl.semantics.expr import BOOL, F32, TRUE, ZERO, Cast, Const, Expr, Given, Op, Option, Select, Size, Tensor, walk
from kdsl.semantics.kernel import Kernel, OptionParameter, Parameter, Requirement, ScalarParameter, Value
from kdsl.semantics.limits import MOST_DEPTH, check_written_out, too_deep
from kdsl.semantics.names import CONSTANTS, NUMBERS, Builtin, Def, FunctionChoice, Place, Scope, check_distinct
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover
from kdsl.syntax import habits, tree

_SHAPE_OPERATORS = {"+": "+", "-": "-", "*": "*", "/": "exact_div", "//": "//", "%": "%", "**": "**"}
_RESERVED_TYPES = DTYPES.keys() - {"i16", "u16", "u32"}  # those three give way to any name of the spec's own
_PYTHON_NUMBERS = {"float": "f32", "int": "i32, or i64"}
_SHAPE_FUNCTIONS = ("cdiv", "minimum", "maximum")


def prover_of(kernel: Kernel) -> Prover:
    """A prover that knows the requirements, and that each `/` in the shape of a required tensor is exact."""
    sizes = [size for each in kernel.tensors if not each.optional and each.condition is TRUE for size in each.shape]
    certain = [size for size in sizes if not any(isinstance(part, Select) for part in walk(size))]
    divisions = [part for part in walk(*certain) if isinstance(part, Op) and part.op == "exact_div"]
    exact = [build.op("==", build.op("%", *division.args), ZERO) for division in divisions]
    return Prover().assuming([*(requirement.condition for requirement in kernel.requirements), *exact])


def literal_value(node: tree.Node, scope: Scope, what: str) -> Value:
    value = Elaborator().value(node, Place(scope))
    if not isinstance(value, Const):
        raise error(f"{what} must be a literal", node.span, "write a number, true or false")
    return value.value


def static_value(value: Expr, node: tree.Node, what: str) -> Expr:
    if not value.is_static:
        raise error(f"{what} may use only sizes, types and options", node.span, "make a scalar that it needs a const")
    return value


class SignatureChecker:
    def __init__(self, node: tree.Kernel, file_scope: Scope) -> None:
        self.node = node
        self.file_scope = file_scope
        self.scope = file_scope.new_child()
        self.place = Place(self.scope)
        self.elaborator = Elaborator()
        self.declared = [each.name for each in (*node.type_variables, *node.parameters, *node.outputs)]
        self.sizes: dict[str, tree.Name] = {}
        self.requirements: dict[Expr, Requirement] = {}
        self.signed_options: set[str] = set()
        self.arguments = [each for each in node.parameters if isinstance(each, tree.Argument)]
        self.options = [each for each in node.parameters if isinstance(each, tree.Option)]

    def check(self) -> tuple[Kernel, Scope]:
        """The kernel as yet without equations, and the scope of its body."""
        check_distinct(self.declared, "parameters")
        type_variables = tuple(map(self._type_variable, self.node.type_variables))
        parameters: dict[str, Parameter] = {each.name.text: self._option(each) for each in self.options}
        self._declare_sizes()
        errors = ErrorList()
        for argument in self.arguments:
            with errors.attempt(argument.span):
                check = self._scalar if argument.shape is None else self._tensor
                parameters[argument.name.text] = check(argument)
        errors.raise_if_any()
        inputs = [each for each in parameters.values() if isinstance(each, Tensor)]
        outputs = tuple(self._output(output, inputs) for output in self.node.outputs)
        self._check_solvable(inputs)
        self._check_types_bound(inputs)
        ordered = tuple(parameters[each.name.text] for each in self.node.parameters)
        requirements = tuple(self.requirements.values())
        name, doc, span, sizes = self.node.name.text, self.node.doc, self.node.span, tuple(self.sizes)
        return Kernel(name, doc, span, type_variables, sizes, ordered, outputs, (), requirements, {}), self.scope

    def _type_variable(self, node: tree.TypeVariable) -> Element:
        _check_not_a_type(node.name)
        choices: list[str] = []
        for choice in node.choices:
            if choice.text not in DTYPES and choice.text not in TYPE_CLASSES:
                raise _unknown_type(choice, [*DTYPES, *TYPE_CLASSES])
            choices += TYPE_CLASSES.get(choice.text, (choice.text,))
        element = self.scope[node.name.text] = Element(node.name.text, tuple(dict.fromkeys(choices)))
        return element

    def _option(self, node: tree.Option) -> OptionParameter:
        _check_not_a_type(node.name)
        numbers = {*CONSTANTS, *(NUMBERS.keys() - self.file_scope.keys())}
        if any(isinstance(each, tree.Name) and each.text not in numbers for each in node.choices or ()):
            return self._named_option(node)
        name = node.name.text
        if node.choices is None and Place(self.file_scope).function_or_type(node.default):
            hint = f"write const {name} in {{{node.default.span.text}, ...}} = {node.default.span.text}"
            raise error("a choice of function or type must list its choices", node.default.span, hint)
        default = literal_value(node.default, self.file_scope, "the default of a const")
        choices = tuple(literal_value(each, self.file_scope, "a choice") for each in node.choices or ())
        kinds = {type(each) for each in (default, *choices)}
        if kinds == {int, float}:
            default, choices = float(default), tuple(map(float, choices))
        elif len(kinds) > 1:
            raise error("the choices must all be of one kind", node.span, "list only numbers, or true and false")
        if choices and default not in choices:
            hint = f"pick from {', '.join(each.span.text for each in node.choices or ())}"
            raise error("the default must be one of the choices", node.default.span, hint)
        option = self.scope[name] = Option(name, max(Const(default).types))
        if option.is_integer and min(map(int, (default, *choices))) < 0:
            self.signed_options.add(name)
        if choices and option.is_integer:
            self._require_at_least(option, min(map(int, choices)), node)
        return OptionParameter(name, default, tuple(dict.fromkeys(choices)) or None)

    def _named_option(self, node: tree.Option) -> OptionParameter:
        name, listed = node.name.text, node.choices or ()
        meanings = {each.text: Place(self.file_scope).callee(each) for each in listed if isinstance(each, tree.Name)}
        functions = tuple((text, each) for text, each in meanings.items() if isinstance(each, Def | Builtin))
        if not all(isinstance(each, tree.Name) for each in listed) or 0 < len(functions) < len(meanings):
            raise error("the choices must all be of one kind", node.span, "list only functions, types or numbers")
        default = node.default.span.text
        if default not in meanings:
            raise error("the default must be one of the choices", node.default.span, f"pick from {', '.join(meanings)}")
        chooser = Option(name, ValueType.CHOICE)
        self.scope[name] = FunctionChoice(chooser, functions) if functions else Element(name, tuple(meanings))
        return OptionParameter(name, default, tuple(meanings), is_type=not functions)

    def _require_at_least(self, value: Expr, least: int, node: tree.Node) -> None:
        if not self.elaborator.prover.nonnegative(polynomial(value) - least):
            condition = value >= least
            self.requirements[condition] = Requirement(condition, f"{show(value)} must be at least {least}", node.span)
            self.elaborator.prover = self.elaborator.prover.assuming([condition])

    def _declare_sizes(self) -> None:
        """Declares as a size each name in a parameter's shape that stands for nothing else."""
        skipped = {name.text for name in self.declared} | {*CONSTANTS, *_RESERVED_TYPES}
        skipped |= {each.span.text for option in self.options for each in option.choices or ()}
        parts = tree.descendants(*(dimension for argument in self.arguments for dimension in argument.shape or ()))
        called = {part.function for part in parts if isinstance(part, tree.Call)}
        for part in parts:
            if isinstance(part, tree.Name) and part.text not in skipped and part not in called:
                self.sizes.setdefault(part.text, part)
                self.scope[part.text] = Size(part.text)
        check_distinct([*self.declared, *self.sizes.values()], "parameters or sizes")

    def _element(self, name: tree.Name) -> Element:
        found = self.scope.get(name.text)
        if isinstance(found, Element):
            return found
        if name.text in DTYPES:
            return Element.fixed(name.text)
        if name.text in TYPE_CLASSES:
            raise error(f"'{name.text}' is a class of types", name.span, f"declare <T: {name.text}> and write T here")
        raise _unknown_type(name, [*DTYPES, *(each for each, what in self.scope.items() if isinstance(what, Element))])

    def _scalar(self, node: tree.Argument) -> ScalarParameter:
        if node.element.text in _PYTHON_NUMBERS and node.element.text not in self.scope:
            message = f"a scalar has one type, but '{node.element.text}' is a class of types"
            raise error(message, node.element.span, f"write {_PYTHON_NUMBERS[node.element.text]}")
        name, element = node.name.text, self._element(node.element)
        if node.inout or node.promises:
            hint = f"for one element, write {element.name}[]"
            raise error(f"'{name}' is a Python number, not a tensor", node.span, hint)
        value_type = max(element.value_types)
        scalar = (expr.OptionalScalar if node.optional else expr.Scalar)(name, value_type)
        self.scope[name] = scalar if element.name in ("f32", "i32", "i64", "bool") else Cast(element, scalar)
        if node.default is None:
            return ScalarParameter(name, value_type, None, node.optional)
        if node.optional:
            raise error("an optional argument's default is None", node.default.span, "remove the '?' or the default")
        default = static_value(self.elaborator.number(node.default, self.place), node.default, "a default")
        if (default.types == BOOL) != (scalar.types == BOOL) or (default.types == F32 and scalar.types != F32):
            raise error(f"this default is not of type {element.name}", node.default.span, "change one to match")
        return ScalarParameter(name, value_type, build.as_float(default) if scalar.types == F32 else default, False)

    def _tensor(self, node: tree.Argument) -> Tensor:
        if node.default is not None:
            raise error("a tensor has no default", node.default.span, "put '?' after the shape to make it optional")
        tensor = self._shaped(node, "inout" if node.inout else "input")
        if node.optional:
            tensor = replace(tensor, optional=True, condition=Given(tensor.name) if node.inout else TRUE)
        for promise in node.promises:
            if promise.kind != "in" and not tensor.element.value_types <= {ValueType.INT, ValueType.I64}:
                raise error(f"'{promise.kind}' is a promise about integers", promise.span, "use i32 or i64")
            if promise.kind == "splits" and len(tensor.shape) != 1:
                raise error("'splits' is a promise about a list of offsets", promise.span, "give it the shape [B + 1]")
            args = [self._promised(arg, promise, tensor.element.value_types != F32) for arg in promise.args]
            if promise.kind == "in":
                tensor = replace(tensor, drawn_from=(args[0], args[1]))
            else:
                tensor = replace(tensor, splits=args[0]) if args else replace(tensor, unique=True)
        self.scope[tensor.name] = tensor
        return tensor

    def _promised(self, node: tree.Node, promise: tree.Promise, is_integer: bool) -> Expr:
        if promise.kind == "splits" or (is_integer and "/" in node.span.text):
            return self._size(node)
        return static_value(self.elaborator.number(node, self.place), node, "a range")

    def _output(self, node: tree.Output, inputs: list[Tensor]) -> Tensor:
        if node.shape is None:
            raise error("an output is a tensor", node.span, f"for one element, write {node.element.text}[]")
        tensor = self._shaped(node, "output")
        if tensor.folded and not any(each.folded and each.shape[0] is tensor.shape[0] for each in inputs):
            raise error("no parameter has these leading dimensions", node.shape[0].span, "star them in a parameter too")
        if node.condition is not None:
            optional = {each.name.text: Given(each.name.text) for each in self.arguments if each.optional}
            condition = self.elaborator.condition(node.condition, Place(self.scope.new_child(dict(optional))))
            tensor = replace(tensor, condition=static_value(condition, node.condition, "an output's condition"))
        self.scope[tensor.name] = tensor
        return tensor

    def _shaped(self, node: tree.Argument | tree.Output, role: str) -> Tensor:
        dimensions = node.shape or ()
        shape = tuple(self._size(dimension.size) for dimension in dimensions)
        for position, dimension in enumerate(dimensions):
            if dimension.starred and (position > 0 or not isinstance(shape[0], Size)):
                raise error("only a first dimension that is one name may have a '*'", dimension.span, "write [*M, ...]")
        return Tensor(node.name.text, self._element(node.element), shape, role, bool(shape) and dimensions[0].starred)

    def _size(self, node: tree.Node) -> Expr:
        size = self._size_part(node)
        if size.height > MOST_DEPTH:
            raise too_deep(node.span)
        check_written_out(size, node.span)
        if isinstance(size, Const) and int(size.value) < 0:
            raise error("a size cannot be negative", node.span, "use 0 or more")
        return size

    def _size_part(self, node: tree.Node) -> Expr:
        """Part of a shape: an integer expression in which `/` is exact and a power is an integer."""
        match node:
            case tree.Operation(_, operator, (first, second)) if operator in _SHAPE_OPERATORS:
                left, right = self._size_part(first), self._size_part(second)
                if operator == "**":
                    if isinstance(right, Const) and int(right.value) < 0:
                        raise error("a size must be an integer, but this is a fraction", node.span, "divide with '/'")
                    self._require_at_least(right, 0, second)
                if right is ZERO and operator in ("/", "//", "%"):
                    raise error("division by zero", second.span, "divide by something else")
                size = build.op(_SHAPE_OPERATORS[operator], left, right)
                if not isinstance(size, Const) and isinstance(left, Const) and isinstance(right, Const):
                    raise error("this is not a whole number that fits 64 bits", node.span, "in a shape, '/' is exact")
                return size
            case tree.Call(_, name, (first, second)) if name.text in _SHAPE_FUNCTIONS and name.text not in self.scope:
                operands = [(self._size_part(arg), arg.span) for arg in (first, second)]
                return operators.operate(name.text, operands, self.elaborator.prover)
            case tree.Conditional(_, then, condition, otherwise):
                chosen = static_value(self.elaborator.condition(condition, self.place), condition, "a shape")
                return build.select(chosen, self._size_part(then), self._size_part(otherwise))
            case tree.Name(span, text) if any(text == each.name.text for each in self.arguments):
                raise error("a shape may use only sizes and options", span, f"write const {text} = ...")
            case tree.Name(span, text) if self.place.meaning(node) is None:
                hint = suggest(text, self.sizes, f"give a parameter this size, or add: const {text} = ...")
                raise error(f"size '{text}' is not known from the arguments", span, hint)
        size = operators.integer(self.elaborator.value(node, self.place), node.span, "a size")
        static_value(size, node, "a shape")
        if isinstance(size, Option) and size.name not in self.signed_options:
            self._require_at_least(size, 0, node)
        return size

    def _check_solvable(self, inputs: list[Tensor]) -> None:
        unknown = {Size(name) for name in self.sizes}
        dimensions = [size for tensor in inputs for size in tensor.shape]
        while solved := {size for each in dimensions if (size := _solved_by(each, unknown)) is not None}:
            unknown -= solved
        for name, node in self.sizes.items():
            if Size(name) in unknown:
                hint = f"give some parameter a dimension in which {name} is the only unknown, or make it a const"
                raise error(f"size '{name}' cannot be solved from the arguments", node.span, hint)

    def _check_types_bound(self, inputs: list[Tensor]) -> None:
        for variable in self.node.type_variables:
            name = variable.name.text
            if all(tensor.element.name != name for tensor in inputs):
                hint = f"let the caller choose it: const {name} in {{f16, bf16}} = bf16"
                raise error(f"no tensor argument binds the type '{name}'", variable.span, hint)


def _solved_by(dimension: Expr, unknown: set[Size]) -> Size | None:
    """The one unknown size that the dimension's value determines."""
    mentioned = [node for node in walk(dimension) if isinstance(node, Size) and node in unknown]
    if len(mentioned) != 1:
        return None
    expanded = polynomial(dimension)
    hidden = any(mentioned[0] in walk(*atom.children) for atom in expanded.atoms)
    return mentioned[0] if not hidden and expanded.powers_of(mentioned[0]) in ({1}, {-1}) else None


def _check_not_a_type(name: tree.Name) -> None:
    if name.text in _RESERVED_TYPES:
        raise error(f"'{name.text}' is already a type", name.span, "pick another name")


def _unknown_type(name: tree.Name, known: list[str]) -> SpecError:
    otherwise = f"the types are {', '.join(known)}"
    if name.text[0].isupper():
        otherwise = f"declare it after the kernel's name, as in <{name.text}: float>; {otherwise}"
    hint = habits.for_type(name.text) or suggest(name.text, known, otherwise)
    return error(f"unknown type '{name.text}'", name.span, hint)
