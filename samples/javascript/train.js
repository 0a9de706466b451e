// A shop's orders: objects, closures, strings, JSON, regular expressions and sorting.
var seed = 1;
function random(limit) { seed = (seed * 16807) % 2147483647; return seed % limit; }

function Order(id) {
    this.id = id;
    this.customer = "customer-" + random(50);
    this.items = [];
    for (var i = random(5); i >= 0; i--)
        this.items.push({ name: "item" + random(200), price: random(9000) / 100, count: 1 + random(4) });
}
Order.prototype.total = function () {
    return this.items.reduce(function (sum, item) { return sum + item.price * item.count; }, 0);
};
function ways(amount, coin) {
    return amount < 0 || coin > 4 ? 0 : amount === 0 ? 1 : ways(amount - coin, coin) + ways(amount, coin + 1);
}

var check = 0;
for (var round = 0; round < 100 * SCALE; round++) {
    var orders = [], totals = {};
    for (var id = 0; id < 60; id++) orders.push(new Order(id));
    orders.sort(function (a, b) { return a.total() - b.total(); });
    orders.forEach(function (order) { totals[order.customer] = (totals[order.customer] || 0) + order.total(); });
    var text = JSON.stringify(orders.slice(0, 20));
    check += JSON.parse(text).length + text.replace(/item(\d+)/g, "<$1>").split(",").length;
    for (var name in totals) check += name.toUpperCase().charCodeAt(name.length - 1) ^ Math.floor(totals[name]);
    check += ways(20 + round % 5, 1) + eval("(" + round + " + 1) * 2");
}
check;
