@echo off
rem The Makefile's run, test and lab, for Windows.
setlocal
cd /d "%~dp0"
if "%PYTHON%"=="" set PYTHON=python
set PACKAGE=.
set TASK=
if "%1"=="run" set TASK=qlab run quick
if "%1"=="lab" set TASK=jupyterlab notebooks
if "%1"=="test" set TASK=pytest -n auto --maxprocesses 4 --dist loadfile
if "%1"=="test" set PACKAGE=.[dev]
if "%TASK%"=="" (
    echo Usage: .\make run, .\make test or .\make lab
    exit /b 2
)

if not exist .venv\Scripts\python.exe "%PYTHON%" -m venv .venv
if errorlevel 1 exit /b 1
.venv\Scripts\python -m pip install --quiet --editable "%PACKAGE%"
if errorlevel 1 exit /b 1
.venv\Scripts\python -m %TASK%
