// A text index with a tree of words, and a small calculator.
var state = 7;
function next(limit) { state = (state * 48271) % 2147483647; return state % limit; }
function word() {
    var letters = [];
    for (var i = 2 + next(3); i > 0; i--) letters.push(String.fromCharCode(97 + next(9)));
    return letters.join("");
}

function Tree(key) { this.key = key; this.count = 1; this.left = this.right = null; }
Tree.prototype.add = function (key) {
    var side = key < this.key ? "left" : "right";
    if (key === this.key) this.count++;
    else if (this[side]) this[side].add(key);
    else this[side] = new Tree(key);
};
Tree.prototype.each = function (visit) {
    if (this.left) this.left.each(visit);
    visit(this);
    if (this.right) this.right.each(visit);
};
function calculate(tokens) {
    var stack = [];
    tokens.forEach(function (token) {
        switch (token) {
        case "+": stack.push(stack.pop() + stack.pop()); break;
        case "*": stack.push(stack.pop() * stack.pop() % 1009); break;
        default: stack.push(parseInt(token, 10));
        }
    });
    return stack[0];
}

var sum = 0;
for (var pass = 0; pass < 150 * SCALE; pass++) {
    var text = "", formula = "1", tree = new Tree("e"), rows = [];
    for (var i = 0; i < 300; i++) text += word() + (i % 9 ? " " : ". ");
    text.match(/[a-z]+/g).forEach(function (each) { tree.add(each); });
    tree.each(function (node) { rows.push({ word: node.key, count: node.count }); });
    rows.sort(function (a, b) { return b.count - a.count || (a.word < b.word ? -1 : 1); });
    for (i = 0; i < 100; i++) formula += " " + next(100) + (next(2) ? " +" : " *");
    sum += JSON.parse(JSON.stringify(rows))[0].count + calculate(formula.split(" "));
}
sum;
