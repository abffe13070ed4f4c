"""Node and edge tables, as programs and people export them."""

import gzip

import numpy as np
import pytest

from energy_models.data import open_bags, open_graphs, open_images, open_network
from energy_models.data.opening import open_any
from energy_models.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

NODES = "id,age,city,label\n1,30.5,Oslo,0\n2,41,Rome,1\n3,25,Oslo,\n4,60,Rome,0\n"
EDGES = "source,target\n1,2\n2,3\n"
SET_NODES = "graph_id,id,atom,label\na,0,C,1\na,1,N,1\nb,0,C,0\nb,1,C,0\nb,2,N,0\n"
SET_EDGES = "graph_id,source,target,bond\na,0,1,single\nb,2,1,double\n"
BARE_NODES = "graph_id,id,atom\na,0,C\na,1,N\nb,0,C\nb,1,C\nb,2,N\n"


def pair(nodes=NODES, edges=EDGES, **others):
    return {f"{name}.csv": text.encode() for name, text in {"nodes": nodes, "edges": edges, **others}.items()}


def with_ids(title, *ids):
    rows = [row.partition(",")[2] for row in NODES.splitlines()]
    return "".join(f"{first},{row}\n" for first, row in zip([title, *ids], rows, strict=True))


def test_values(pack):
    network = open_network(pack(pair())).splits["train"]
    assert (network.names, network.labels.tolist()) == (("1", "2", "3", "4"), [0, 1, -1, 0])
    assert network.node_columns == ("city=Oslo", "city=Rome", "age")
    assert network.continuous.tolist() == [False, False, True]
    assert network.graph.nodes.tolist() == [[1, 0, 30.5], [0, 1, 41], [1, 0, 25], [0, 1, 60]]
    assert (network.graph.senders.tolist(), network.graph.receivers.tolist()) == ([1, 0, 2, 1], [0, 1, 1, 2])


SAME = {
    "untidy edges": pair(edges="source,target\n3,2\n\n2,1\n1,2\n4,4\n1,2"),
    "pandas": pair(
        ",id,age,city,label\n0,1,30.5,Oslo,0.0\n1,2,41.0,Rome,1.0\n2,3,25.0,Oslo,\n3,4,60.0,Rome,0.0\n",
        ",src,dst\n0,1.0,2.0\n1,2.0,3.0\n",
    ),
    "index as id": pair(with_ids("", 1, 2, 3, 4), ",0,1\n0,1,2\n1,2,3\n"),
    "row numbers": pair("".join(row.partition(",")[2] for row in NODES.splitlines(True)), "from,to\n0,1\n1,2\n"),
    "unusual names": pair(with_ids("account", 1, 2, 3, 4), "payer,payee\n1,2\n2,3\n"),
    "leading zeros lost": pair(with_ids("id", "001", "002", "003", "004")),
    "leading zeros matter": pair(with_ids("id", "007", "7", "07", "7.0"), "source,target\n007,7\n7,07\n"),
    "strings": pair(with_ids("name", '"Li, A"', "NA", "é", "x"), 'source,target\n"Li, A",NA\nNA,é\n'),
    "gephi": pair(
        "Id,Label,timeset,age,city,class\n1,Al,,30.5,Oslo,0\n2,Bo,,41,Rome,1\n3,Cy,,25,Oslo,\n4,Di,,60,Rome,0\n",
        "Source,Target,Type,Id,Label,timeset,Weight\n1,2,Undirected,0,,,1\n2,3,Undirected,1,,,1.0\n",
    ),
    "neo4j": {
        "people.csv": b"personId:ID(P),age:float,city,label:int,:LABEL\n"
        b"1,30.5,Oslo,0,P\n2,41,Rome,1,P\n3,25,Oslo,,P\n4,60,Rome,0,P\n",
        "knows.csv": b":START_ID(P),note:IGNORE,:END_ID(P),:TYPE\n1,a,2,KNOWS\n2,b,3,KNOWS\n",
    },
    "networkx": {"nodes.csv": NODES.encode(), "g.edgelist": b"1 2 {}\n2 3 {}\n"},
    "snap": {"nodes.csv": NODES.encode(), "edges.txt.gz": gzip.compress(b"# Nodes: 4, Edges: 2\n1\t2\n2\t3\n")},
    "no header": pair(with_ids("id", "a", "b", "c", "d"), "a,b\nb,c\n"),
    "hashtags": pair(with_ids("id", "#a", "#b", "#c", "#d"), "#comment\n#a,#b\n#b,#c\n"),
    "savetxt": pair(edges="# source target\n1.0e+00 2.0e+00\n2.0e+00 3.0e+00\n"),
    "spreadsheet": {
        f"Shop - {name}.csv": text.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig")
        for name, text in {"Nodes": "Customers,,,\n,,,\n" + NODES, "Edges": EDGES + ",\n"}.items()
    },
    "table of labels": pair(
        "id,age,city\n1,30.5,Oslo\n2,41,Rome\n3,25,Oslo\n4,60,Rome\n", labels="id,is_fraud\n4,False\n2,True\n1,false\n"
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_exports(pack, form):
    digest, folder = open_network(pack(pair(), "clean.zip")).digest, pack(SAME[form])
    for source in (folder, *folder.iterdir()):
        assert open_any(source).digest == digest


def test_splits_relations_and_options(pack):
    nodes = "id,x,note,state,split\n1,5,a,ok,train\n2,6,b,bad,Val\n3,7,c,ok,test\n4,8,d,,train\n"
    edges = "source,target,type,weight\n1,2,pays,2\n2,1,calls,3\n"
    data = open_network(pack(pair(nodes, edges)), label_column="state", positive="bad", ignore_columns=["note"])
    network = data.splits["train"]
    assert (data.classes, network.node_columns) == (("ok", "bad"), ("x",))
    assert network.splits.tolist() == [np.eye(3, 4, dtype=bool).tolist()]
    assert network.edge_columns == ("type=calls", "type=pays", "weight")
    assert network.graph.edges.tolist() == [[1, 1, 3]] * 2


SAME_SETS = {
    "table of labels": pair(BARE_NODES, SET_EDGES, graphs="graph_id,label\nb,0\na,1\n"),
    "label on one row": pair("graph,id,atom,y\na,0,C,1\na,1,N,\nb,0,C,0\nb,1,C,\nb,2,N,\n", SET_EDGES),
    "ids across graphs": pair(
        "graph_id,id,label,graph_label\na,1,6,1\nb,3,6,0\nb,4,6,0\na,2,7,1\nb,5,7,0\n",
        "source,target,bond\n1,2,single\n4,5,double\n",
    ),
}


@pytest.mark.parametrize("form", SAME_SETS)
def test_sets_of_graphs(pack, form):
    data = open_graphs(pack(pair(SET_NODES, SET_EDGES), "clean"))
    graphs = data.splits["train"]
    assert (graphs.labels.tolist(), graphs.node_columns) == ([1, 0], ("atom=C", "atom=N"))
    assert (graphs[1].senders.tolist(), graphs[1].edges.tolist()) == ([2, 1], [[1, 0]] * 2)
    assert open_any(pack(SAME_SETS[form])).digest == data.digest


FAULTS = {
    r"edges.csv, line 5: an edge to node '9'.*nodes.csv": pair(edges=EDGES + "\n3,9\n"),
    r"edges.csv, line 1: an edge to node '9'": pair(edges="9,1\n1,2\n2,3\n"),
    r"edges.csv, line 4: an edge to node ''": pair(edges=EDGES + "3,\n"),
    r"edges.csv, line 2: an edge to node '7.0'": pair(with_ids("id", "007", 7, 1, 2), "u,v\n7.0,1\n1,2\n"),
    r"edges.csv, line 1: holds a dictionary": pair(edges="1,2,{'weight': 2}\n"),
    r"nodes.csv, line 6: node '2' is already on line 3": pair(NODES + "2,1,Oslo,0\n"),
    r"nodes.csv, line 6, column 'age': '4o'": pair(NODES + "5,4o,Oslo,0\n"),
    r"nodes.csv, line 6, column 'age': '' is a missing": pair(NODES + "5,,Oslo,0\n"),
    r"nodes.csv, line 6: has 2 values": pair(NODES + "5,1\n"),
    r"nodes.csv: has no column label": pair(NODES.replace("label", "state")),
    r"'class' and 'label' could each": pair(NODES.replace("city", "class")),
    r"line 2, column 'split': 'Oslo' is not train": pair(NODES.replace("city", "split")),
    r"its header is an edge": pair(edges="Payments\n1,2\n2,3\n3,4\n"),
    r"has no node table": {"edges.csv": EDGES.encode()},
    r"several edge tables": pair(more_edges=EDGES),
    r"edges.csv, line 4: an edge to node '2'.*this graph": pair(SET_NODES, SET_EDGES + "a,0,2,single\n"),
    r"edges.csv, line 4, column 'graph_id': 'c' has no nodes": pair(SET_NODES, SET_EDGES + "c,0,1,single\n"),
    r"line 4: node '0' is already.*needs graph_id": pair(SET_NODES, "source,target\n0,1\n"),
    r"line 7, column 'label': graph 'b' has the label '1' here and '0'": pair(SET_NODES + "b,3,C,1\n", SET_EDGES),
    r"line 4: graph 'b' has no label in .*graphs.csv": pair(BARE_NODES, SET_EDGES, graphs="graph_id,label\na,1\n"),
    r"graphs.csv, line 2.*'c' is not in": pair(BARE_NODES, SET_EDGES, graphs="graph_id,label\nc,1\n"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults(pack, message):
    with pytest.raises(InputError, match=message):
        open_any(pack(FAULTS[message]))


def test_doubtful_categories_get_a_warning(pack):
    nodes = "id,email,x,label\n" + "".join(f"{at},{at}@x,{at % 3},{at % 2}\n" for at in range(12))
    with pytest.warns(UserWarning, match="'email' is left out"):
        assert open_network(pack(pair(nodes))).splits["train"].node_columns == ("x",)
    with pytest.warns(UserWarning, match="'Oslo' and 'OSLO' as two"):
        open_network(pack(pair(NODES + "5,1,OSLO,0\n"), "spellings"))


def test_other_columns_in_the_table_of_labels_are_not_ignored_in_silence(pack):
    folder = pack(pair("id,age\n1,3.5\n2,4\n3,5\n", labels="id,label,split,z\n1,0,train,1\n2,1,test,2\n"))
    data = open_network(folder)
    assert data.splits["train"].splits.tolist() == [[[True, False, False], [False] * 3, [False, True, False]]]
    assert [note.rpartition("/")[2] for note in data.unused] == ["labels.csv: these columns are not used: 'z'."]
    with pytest.raises(InputError, match=r"labels\.csv: gives no features\. Move 'z'"):
        open_network(folder, keep_columns=["z"])


def test_parquet_and_workbooks(pack, saved):
    digest = open_network(pack(pair())).digest
    for suffix in ("parquet", "xlsx"):
        folder = pack({f"nodes.{suffix}": saved(suffix, NODES), f"edges.{suffix}": saved(suffix, EDGES)}, suffix)
        assert open_network(folder).digest == open_any(folder / f"nodes.{suffix}").digest == digest
    book = pack({"shop.xlsx": saved("xlsx", Notes="From the shop", Nodes=NODES, Edges=EDGES)}, "book") / "shop.xlsx"
    assert open_network(book).digest == open_any(book.parent).digest == digest


def test_another_encoding_is_asked_for_and_then_read(pack):
    files = {"people.csv": NODES.replace("Oslo", "Тверь").encode("utf-16"), "paid.csv": EDGES.encode("utf-16")}
    with pytest.raises(InputError, match=r"people.csv, line 1: .*--encoding"):
        open_network(folder := pack(files))
    assert "city=Тверь" in open_network(folder, encoding="utf-16").splits["train"].node_columns


def test_links_beside_pictures_are_no_graph(pack, png):
    folder = pack({"a.png": png(0), "links.txt": b"a.png, camera\n", "labels.csv": b"id,label\na,1\n", "x.mat": b""})
    assert open_any(folder).kind == "image-folder"


def test_a_table_finds_its_own_partner(pack):
    bags = b"bag,label,x\n1,0,1\n2,1,2\n"
    files = {f"a_{name}": text for name, text in pair().items()} | {"bags.csv": bags, "c_nodes.csv": NODES.encode()}
    folder = pack(files | {f"b_{name}": text for name, text in pair(SET_NODES, SET_EDGES).items()})
    kinds = [open_any(folder / name).kind for name in ("a_edges.csv", "b_nodes.csv", "bags.csv")]
    assert kinds == ["network", "graphs", "bags"]
    with pytest.raises(InputError, match=r"c_nodes\.csv: has no edge table"):
        open_network(folder / "c_nodes.csv")
    for reader, message in {open_images: "a graph's", open_bags: "a graph's", open_graphs: "is one network"}.items():
        with pytest.raises(InputError, match=message):
            reader(folder / "a_nodes.csv")
    with pytest.raises(InputError, match="is a set of graphs"):
        open_network(folder / "b_edges.csv")
