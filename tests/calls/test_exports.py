"""Three invented calls, in the layouts that centres publish."""

import numpy as np
import pandas as pd
import pytest

from qlab import read_calls
from qlab.bench.calls import benchmark

TIMES = pd.to_datetime(["2022-01-05 00:07:09", "2022-01-13 12:30:00", "2022-01-21 18:45:31"])
US, SOCRATA = "%m/%d/%Y %I:%M:%S %p", "%Y %b %d %I:%M:%S %p"

# Header, row and where the city is. In a row, t is the call's time, u a later time and n its number.
LAYOUTS = {
    "new york police": (
        "CAD_EVNT_ID,CREATE_DATE,INCIDENT_DATE,INCIDENT_TIME,GEO_CD_X,GEO_CD_Y,ADD_TS,DISP_TS,CLOSNG_TS,"
        "Latitude,Longitude",
        "{n},{u:%m/%d/%Y},{t:%Y-%m-%d}T00:00:00.000,{t:%H:%M:%S},987654,201234,{u:US},{u:US},{u:US},{lat},{lon}",
        (-73.9, 40.7),
    ),
    "new york 311": (
        "Unique Key,Created Date,Closed Date,Due Date,X Coordinate (State Plane),Y Coordinate (State Plane),"
        "Latitude,Longitude,Location",
        '{n},{t:US},{u:US},,"1,001,234","201,234",{lat},{lon},"({lat}, {lon})"',
        (-73.9, 40.7),
    ),
    "baltimore": (
        "recordId,callDateTime,priority,callNumber,incidentLocation,location",
        '{n},{t:US},High,P{n},100 MAIN ST,"100 MAIN ST\nBALTIMORE, MD\n({lat}, {lon})"',
        (-76.6, 39.3),
    ),
    "new orleans": (
        "NOPD_Item,Type,MapX,MapY,TimeCreate,TimeDispatch,TimeArrive,TimeClosed,Location",
        "A{n},21,3681234,531234,{t:%Y-%m-%dT%H:%M:%S}.000,{u:US},{u:US},{u:US},POINT ({lon} {lat})",
        (-90.1, 29.9),
    ),
    "cincinnati": (
        "ADDRESS_X,LATITUDE_X,LONGITUDE_X,CREATE_TIME_INCIDENT,EVENT_NUMBER,INCIDENT_TYPE_ID,"
        "ARRIVAL_TIME_PRIMARY_UNIT,CLOSED_TIME_INCIDENT,DISPATCH_TIME_PRIMARY_UNIT",
        "MAIN ST,{lat},{lon},{t:SOCRATA},CPD{n},X,{u:SOCRATA},{u:SOCRATA},{u:SOCRATA}",
        (-84.5, 39.1),
    ),
    "toronto": (
        "_id,Incident_Number,Ext_agent_app_or_defer_time,TFS_Alarm_Time,TFS_Arrival_Time,geometry",
        '{n},F{n},{u},{t},{u},"{{""type"": ""MultiPoint"", ""coordinates"": [[{lon}, {lat}]]}}"',
        (-79.4, 43.7),
    ),
    "toronto police": (
        "OBJECTID,EVENT_UNIQUE_ID,REPORT_DATE,OCC_DATE,LONG_WGS84,LAT_WGS84,x,y",
        "{n},GO-{n},{t:%Y/%m/%d %H:%M:%S},{u:%Y/%m/%d %H:%M:%S},{lon},{lat},-8838000.1,5419000.2",
        (-79.4, 43.7),
    ),
    "detroit": (
        "X,Y,incident_id,call_timestamp,intaketime,dispatchtime,totalresponsetime",
        "{lon},{lat},{n},{t:%Y/%m/%d %H:%M:%S}-05,1.5,2.5,10.1",
        (-83.0, 42.3),
    ),
    "seattle police": (
        "CAD Event Number,CAD Event Original Time Queued,CAD Event Arrived Time,Dispatch Longitude,"
        "Dispatch Latitude",
        "{n},{t:US},{u:US},{lon},{lat}",
        (-122.3, 47.6),
    ),
    "london": (
        "IncidentNumber,DateOfCall,CalYear,TimeOfCall,HourOfCall,Easting_m,Northing_m,Latitude,Longitude,"
        "FirstPumpArriving_AttendanceTime",
        "{n},{t:%d-%b-%y},2022,{t:%H:%M:%S},{t:%H},530000,180000,{lat},{lon},312",
        (-0.1, 51.5),
    ),
    "mexico city": (
        "folio,fecha_creacion,hora_creacion,fecha_cierre,hora_cierre,latitud,longitud",
        "C5/{n},{t:%d/%m/%Y},{t:%H:%M:%S},{u:%d/%m/%Y},{u:%H:%M:%S},{lat},{lon}",
        (-99.1, 19.4),
    ),
    "spanish spreadsheet": (
        "Nº llamada;Fecha y hora de recepción;Fecha fin;Latitud;Longitud",
        "{n};{t:%d/%m/%Y %H:%M:%S};{u:%d/%m/%Y %H:%M:%S};{comma_lat};{comma_lon}",
        (-15.4, 28.1),
    ),
    "caller and station": (
        "Call Date,Call Time,Station Lat,Station Lon,Caller Lat,Caller Lon",
        "{t:%Y%m%d},{t:%H%M%S},40.1,-75.1,{lat},{lon}",
        (-75.3, 40.2),
    ),
    "split fields": (
        "Año,Mes,Día,Hora,Latitud,Longitud",
        "{t:%Y},{t:%m},{t:%d},{t:%H:%M:%S},{lat},{lon}",
        (2.2, 41.4),
    ),
    "all fields split": (
        "year,month,day,hour,minute,second,lat,lon",
        "{t:%Y,%m,%d,%H,%M,%S},{lat},{lon}",
        (2.2, 41.4),
    ),
}


def write(tmp_path, layout):
    header, row, (lon, lat) = LAYOUTS[layout]
    lons, lats = (
        np.round(lon + np.array([0.011, 0.022, 0.033]), 3),
        np.round(lat + np.arange(3) / 80 + 0.001, 4),
    )
    row = row.replace("SOCRATA", SOCRATA).replace("US", US)
    lines = [
        row.format(
            t=t, u=t + pd.Timedelta(minutes=9), n=2200 + n, lon=x, lat=y,
            comma_lon=str(x).replace(".", ","), comma_lat=str(y).replace(".", ","),
        )
        for n, (t, x, y) in enumerate(zip(TIMES, lons, lats, strict=True))
    ]  # fmt: skip
    path = tmp_path / "log.csv"
    path.write_text("\n".join([header, *reversed(lines)]), encoding="utf-8")
    return path, lons, lats


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_needs_no_options(tmp_path, layout):
    path, lons, lats = write(tmp_path, layout)
    calls = read_calls(path)
    assert calls["time"].tolist() == TIMES.tolist()
    np.testing.assert_allclose(calls[["lon", "lat"]], np.column_stack([lons, lats]))
    assert set(calls) <= {"time", "lon", "lat", "id"} and calls.attrs["dropped"] == {}


def test_madrid_map_coordinates_need_their_system(tmp_path):
    path = tmp_path / "madrid.csv"
    path.write_bytes(
        "num_expediente;fecha;hora;localización;coordenada_x_utm;coordenada_y_utm\n"
        "2022S01;13/01/2022;1:30:00;ALCALÁ, 1;440291,27;4474254,64\n"
        "2022S01;13/01/2022;1:30:00;ALCALÁ, 2;440291,27;4474254,64\n"
        "2022S02;14/01/2022;23:05:00;ESPAÑA;500000;4427757,219\n"
        "2022S03;15/01/2022;23:05:00;;0;0\n".encode("cp1252")
    )
    with pytest.raises(ValueError, match=r"not in degrees.*crs"):
        read_calls(path)
    calls = read_calls(path, columns={"crs": "EPSG:25830"}, keep_unplaced=False)
    # The Puerta del Sol, and the zone's central meridian at 40° north.
    np.testing.assert_allclose(calls[["lon", "lat"]], [[-3.7038, 40.4168], [-3, 40]], atol=1e-4)
    assert calls.attrs["dropped"] == {"unusable position": 1, "another row of the same call": 1}
    with pytest.raises(ValueError, match="not a coordinate system"):
        read_calls(path, columns={"crs": "EPSG:0"})


def test_public_logs(public_data):
    seattle = read_calls(public_data / "seattle_fire_2022-01.csv", keep_unplaced=False)
    raw = pd.read_csv(public_data / "seattle_fire_2022-01.csv").dropna(subset="Latitude")
    assert seattle["time"].tolist() == sorted(pd.to_datetime(raw["Datetime"], format=US))
    assert seattle.attrs["dropped"] == {"unusable position": 26}

    city = read_calls(public_data / "sf_fire_2020-04.csv.gz")
    assert len(city) == 5292 and city.attrs["columns"]["time"] == "Received DtTm"
    assert city["lat"].between(37, 38).all() and city["lon"].between(-123, -122).all()
    assert len(read_calls(public_data / "montgomery_911.zip")) == 99_492
    assert len(read_calls(public_data / "san_antonio_police.csv.gz")) == 376_394


def test_benchmark_agrees_with_pandas():
    assert {row["peer_time"] for row in benchmark("quick")} == {"measured"}
